"""Tests of the guard and the gateway with input at and above each size limit.

Each test also asserts that the memory use of the server process is bounded.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from authz.common.encoding import encode_base64url
from authz.guard.middleware.request_body import MAX_BYTES_PER_CALLER
from tests.support.gateway import StubUpstream, start_gateway
from tests.support.issuer import StubIssuer
from tests.support.mcp_servers import build_mcp_url
from tests.support.memory import MIB, limit_memory
from tests.support.middleware import build_rpc_request, build_tool_call
from tests.support.processes import Process, allocate_port, wait_until
from tests.support.raw_http import (
    RawHttpConnection,
    generate_gigabyte_chunks,
    post_chunked,
    post_with_content_length,
)

MAX_BODY_BYTES = 16 * MIB
POLICY = """
rules = [
  { tools = ["refund"], when = "arguments.amount <= 100" },
  { tools = ["pay"], approval = "user" },
  { tools = ["*"], resources = ["*"] },
]
"""
CREDENTIALS = {"AUTHZ_CLIENT_ID": "c_notes", "AUTHZ_CLIENT_SECRET": "unknown to the stub"}


class GuardedServer:
    def __init__(self, kind, issuer, port, process):
        self.kind, self.issuer, self.port, self.process = kind, issuer, port, process

    def build_headers(self, **claims):
        token = self.issuer.issue_token(aud=build_mcp_url(self.port), **claims)
        return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def send_message(self, message, replacement=b"", **claims):
        """Send `message`, with `replacement` substituted for the JSON string "..."."""
        body = json.dumps(message).encode().replace(b'"..."', replacement)
        return post_with_content_length(self.port, "/mcp", self.build_headers(**claims), body)


def is_successful(response):
    return response.status == 200 and json.loads(response.text).get("result") == {"content": []}


@pytest.fixture(scope="module", params=["asgi", "wsgi", "gateway"])
def running_server(request, tmp_path_factory):
    policy_path, port = tmp_path_factory.mktemp("memory_limited") / "policy.toml", allocate_port()
    policy_path.write_text(POLICY)
    with StubIssuer() as issuer, StubUpstream() as upstream:
        if request.param == "gateway":
            options = (
                "--issuer",
                issuer.url,
                "--resource",
                build_mcp_url(port),
                "--policy",
                policy_path,
            )
            process = start_gateway(port, *options, "--upstream", upstream.url, env=CREDENTIALS)
        else:
            script = Path(__file__).with_name("guarded_app.py")
            arguments = request.param, issuer.url, build_mcp_url(port), policy_path, port
            process = Process(sys.executable, script, *arguments, port=port, env=CREDENTIALS)
        with process:
            guarded_server = GuardedServer(request.param, issuer, port, process)
            wait_until(
                lambda: is_successful(
                    guarded_server.send_message(build_tool_call("refund", amount=1))
                )
            )
            yield guarded_server


@pytest.fixture
def server(running_server):
    yield running_server
    assert is_successful(running_server.send_message(build_tool_call("echo")))


def test_body_is_accepted_up_to_limit_and_not_read_further(server):
    port, headers = server.port, server.build_headers()
    max_size_body = json.dumps(build_tool_call("echo")).encode().ljust(MAX_BODY_BYTES)

    with limit_memory(server.process, 8 * MAX_BODY_BYTES / MIB):
        assert is_successful(post_with_content_length(port, "/mcp", headers, max_size_body))
        assert is_successful(post_chunked(port, "/mcp", headers, [max_size_body]))
        for response in (
            post_with_content_length(port, "/mcp", headers, b"", content_length=MAX_BODY_BYTES + 1),
            post_with_content_length(port, "/mcp", headers, b"", content_length=10**15),
            post_chunked(port, "/mcp", headers, [max_size_body, b" "]),
            post_chunked(port, "/mcp", headers, generate_gigabyte_chunks()),
        ):
            assert (response.status, str(MAX_BODY_BYTES) in response.text) == (413, True)
    with limit_memory(server.process, MAX_BODY_BYTES / MIB):
        assert post_chunked(port, "/mcp", {}, generate_gigabyte_chunks()).status == 401


@pytest.mark.parametrize("running_server", ["gateway"], indirect=True)
def test_gateway_rejects_headers_over_size_limit(server):
    def send_padded_request(size):
        headers = server.build_headers() | {"Padding": "x" * size}
        return post_with_content_length(
            server.port, "/mcp", headers, json.dumps(build_tool_call("echo")).encode()
        )

    with limit_memory(server.process, 16):
        assert is_successful(send_padded_request(60_000))
        assert send_padded_request(140_000).status == send_padded_request(32 * MIB).status == 431


def test_tokens_names_keys_and_subscriptions_are_accepted_up_to_limits(server):
    def build_listen_request(uri_count):
        uris = ["notes://1"] * uri_count
        return build_rpc_request(
            "subscriptions/listen", notifications={"resourceSubscriptions": uris}
        )

    def build_call_with_keys(key_count):
        return build_rpc_request(
            "tools/call", name="echo", **dict.fromkeys(map(str, range(key_count - 1)), 0)
        )

    max_padding_size = (
        (16 * 1024 - len(server.build_headers(pad="")["Authorization"]) + len("Bearer ")) * 3 // 4
    )

    with limit_memory(server.process, 32):
        assert is_successful(
            server.send_message(build_tool_call("echo"), pad="x" * (max_padding_size - 1))
        )
        for size in max_padding_size + 2, 40_000:
            error_response = server.send_message(build_tool_call("echo"), pad="x" * size)
            assert (error_response.status, "16384" in error_response.text) == (401, True)
        for build_message, limit in (
            (lambda size: build_tool_call("x" * size), 8192),
            (build_call_with_keys, 256),
            (build_listen_request, 1000),
        ):
            assert is_successful(server.send_message(build_message(limit)))
            for size in limit + 1, 200 * limit:
                error_response = server.send_message(build_message(size))
                assert (error_response.status, str(limit) in error_response.text) == (400, True)


def test_deeply_nested_or_large_json_uses_bounded_memory(server):
    large_array = b"[%s0]" % (b"{}," * (MAX_BODY_BYTES // 3 - 100))
    state_json = b'{"id":"a","asked":[%s""]}' % (b'"ab",' * (MAX_BODY_BYTES // 7))
    request_state = f'"authz.{encode_base64url(state_json)}"'.encode()

    with limit_memory(server.process, 8 * MAX_BODY_BYTES / MIB):
        assert is_successful(server.send_message(build_tool_call("echo", list="..."), large_array))
        assert is_successful(
            server.send_message(build_tool_call("refund", amount=1, list=[0] * 99_998))
        )
    for message, replacement, expected_message in (
        (build_tool_call("echo", list="..."), b"[" * (MAX_BODY_BYTES - 200), "nested too deeply"),
        (
            build_tool_call("refund", amount=1, list="..."),
            b"[" * 64 + b"]" * 64,
            "more than 64 levels deep",
        ),
        (build_tool_call("refund", amount=1, list=[0] * 99_999), b"", "100,000 values"),
        (build_tool_call("refund", amount=1, list="..."), large_array, "100,000 values"),
        (build_tool_call("pay", list="..."), large_array, "32 KiB"),
        (
            build_rpc_request("tools/call", name="pay", requestState="..."),
            request_state,
            "was not issued for this call",
        ),
    ):
        with limit_memory(server.process, 10 * MAX_BODY_BYTES / MIB):
            assert expected_message in server.send_message(message, replacement).text


def test_slow_sender_consumes_only_own_body_budget(server):
    headers, partial_body = (
        server.build_headers() | {"Content-Length": MAX_BODY_BYTES},
        b" " * (MAX_BODY_BYTES - 1),
    )
    # Under WSGI, each connection occupies a server thread, so the WSGI server limits their count.
    max_buffered_count = MAX_BYTES_PER_CALLER // MAX_BODY_BYTES
    connection_count = max_buffered_count if server.kind == "wsgi" else 4 * max_buffered_count
    large_call = build_tool_call("echo", text="x" * MIB)

    with limit_memory(server.process, 2.5 * MAX_BYTES_PER_CALLER / MIB), ExitStack() as exit_stack:
        slow_connections = [
            exit_stack.enter_context(RawHttpConnection(server.port, "/mcp", headers)).send_bytes(
                partial_body
            )
            for _ in range(connection_count)
        ]
        wait_until(
            lambda: (
                sum(connection.has_response for connection in slow_connections)
                >= connection_count - max_buffered_count
            )
        )

        assert is_successful(server.send_message(build_tool_call("echo")))
        assert is_successful(server.send_message(large_call, sub="u_bob"))
        for response in [
            connection.read_response() for connection in slow_connections if connection.has_response
        ]:
            assert (response.status, "64 MiB per caller" in response.text) == (503, True)

    wait_until(lambda: is_successful(server.send_message(large_call)))
