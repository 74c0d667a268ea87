"""The HTTP client for upstreams, against servers that send exact bytes."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trustme
import uvloop

from authz.gateway.http_client.client import UpstreamClient
from authz.gateway.http_client.errors import UpstreamError
from authz.gateway.http_client.response import MAX_UNREAD_BYTES

OK = b"HTTP/1.1 200 OK\r\n"
SHORT_RESPONSE = OK + b"Content-Length: 2\r\n\r\nok"
CHUNKED_HEAD = OK + b"Transfer-Encoding: chunked\r\n\r\n"
OTHER_RESPONSE = OK + b"Content-Length: 5\r\n\r\nother"
CLOSE = object()


class ScriptedUpstream:
    """Answers each request without a body with the next of `responses`, a tuple of writes."""

    def __init__(self, responses):
        self._responses = iter(responses)
        self.heads, self.writers = [], []

    async def serve_connection(self, reader, writer):
        self.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for data in next(self._responses):
                    writer.close() if data is CLOSE else writer.write(data)
        writer.close()


@asynccontextmanager
async def connect_client(*responses, timeout=30, server_tls=None, client_tls=None):
    upstream = ScriptedUpstream(responses)
    server = await asyncio.start_server(upstream.serve_connection, "127.0.0.1", ssl=server_tls)
    url = f"http{'s' * bool(server_tls)}://localhost:{server.sockets[0].getsockname()[1]}/mcp"
    client = UpstreamClient(url, client_tls, timeout)
    try:
        yield client, upstream
    finally:
        client.close()
        server.close()
        for writer in upstream.writers:
            writer.transport.abort()


async def fetch_body(client, body=b"", headers=None):
    response = await client.send_request("POST", "/mcp?a=b", headers or {}, body)
    chunks = []
    while not response.is_at_end:
        chunks.append(await response.read_chunk(30))
    return b"".join(chunks)


@pytest.mark.parametrize(
    ("writes", "connection_count"),
    [
        ((SHORT_RESPONSE,), 1),
        ((CHUNKED_HEAD + b"1\r\no\r\n1\r\nk\r\n0\r\nMcp-Session-Id: trailer\r\n\r\n",), 1),
        ((b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", SHORT_RESPONSE), 1),
        ((OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nok",), 2),
        ((b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok",), 2),
        ((OK + b"\r\nok", CLOSE), 2),
        ((SHORT_RESPONSE + OTHER_RESPONSE,), 2),
        ((SHORT_RESPONSE + b"HTTP/1.1 2",), 2),
        ((SHORT_RESPONSE + b"surplus",), 2),
    ],
)
def test_connection_is_reused_only_after_exactly_one_persistent_response(writes, connection_count):
    async def run_test():
        async with connect_client(writes, (SHORT_RESPONSE,)) as (client, upstream):
            response = await client.send_request("GET", "/", {})
            await asyncio.sleep(0.01)
            assert not {b"link", b"mcp-session-id"} & dict(response.headers).keys()
            body = b""
            while not response.is_at_end:
                body += await response.read_chunk(30)

            assert (response.status, body, await fetch_body(client)) == (200, b"ok", b"ok")
            assert len(upstream.writers) == connection_count

    uvloop.run(run_test())


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 413 Content Too Large\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 307 Temporary Redirect\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 204 No Content\r\nContent-Length: 4\r\n\r\n",
    ],
)
def test_unread_request_body_does_not_prefix_the_next_request(response):
    async def run_test():
        async with connect_client((response,), (SHORT_RESPONSE,)) as (client, upstream):
            await fetch_body(client, b'{"private":1}')
            await fetch_body(client)

            assert upstream.heads[1].startswith(b"POST ")

    uvloop.run(run_test())


def test_host_name_that_cannot_be_encoded_is_a_connection_error():
    client = UpstreamClient(f"http://{'a' * 64}.invalid/mcp", None, 30)

    with pytest.raises(UpstreamError, match="cannot connect") as error_info:
        uvloop.run(fetch_body(client))

    assert not error_info.value.is_request_sent


def test_response_on_idle_connection_reaches_no_caller():
    async def run_test():
        async with connect_client((SHORT_RESPONSE,), (SHORT_RESPONSE,)) as (client, upstream):
            await fetch_body(client)
            upstream.writers[0].write(OTHER_RESPONSE)
            with suppress(OSError):
                await upstream.writers[0].wait_closed()

            assert await fetch_body(client) == b"ok"

    uvloop.run(run_test())


@pytest.mark.parametrize(
    ("writes", "expected_cause"),
    [
        ((CLOSE,), "connection closed"),
        ((OK + b"Content-Length: 3\r\n\r\nok", CLOSE), "connection closed"),
        ((CHUNKED_HEAD + b"2\r\nok\r\n", CLOSE), "connection closed"),
        ((b"SSH-2.0-OpenSSH\r\n",), "not valid"),
        ((CHUNKED_HEAD + b"z\r\n",), "not valid"),
        ((OK + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\nok",), "not valid"),
        ((OK + b"Content-Length: 2\r\n" + CHUNKED_HEAD[len(OK) :],), "not valid"),
        ((OK + b"Transfer-Encoding: gzip, chunked\r\n\r\n",), "not valid"),
        ((b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",), "not valid"),
        ((b"HTTP/1.1 150 X\r\nContent-Length: 3\r\n\r\nbad" + SHORT_RESPONSE,), "not valid"),
        ((OK + b"Content-Length: +2\r\n\r\nok",), "not valid"),
        ((OK + b"Content-Length : 2\r\n\r\nok",), "not valid"),
        ((OK + b"Content-Length: 2\n\nok",), "not valid"),
        ((OK + b"Link: a\r\n Content-Length: 2\r\n\r\nok",), "not valid"),
        ((CHUNKED_HEAD + b"0x2\r\nok\r\n0\r\n\r\n",), "not valid"),
        ((CHUNKED_HEAD + b"1\r\nok\r\n0\r\n\r\n",), "not valid"),
        ((OK + b"Padding: " + b"x" * 100_000,), "headers exceed"),
        ((OK + b"Padding: x\r\n" * 10_000 + b"\r\n",), "headers exceed"),
        ((CHUNKED_HEAD + b"1;" + b"x" * 100_000,), "headers exceed"),
        ((CHUNKED_HEAD + b"0\r\n" + b"Trailer: x\r\n" * 10_000,), "headers exceed"),
        ((b"HTTP/1.1 100 Continue\r\n\r\n" * 5000,), "headers exceed"),
    ],
)
def test_invalid_response_fails_only_its_own_request(writes, expected_cause):
    async def run_test():
        async with connect_client(writes, (SHORT_RESPONSE,)) as (client, _):
            with pytest.raises(UpstreamError, match=expected_cause) as error_info:
                await fetch_body(client)

            assert error_info.value.is_request_sent
            assert await fetch_body(client) == b"ok"

    uvloop.run(run_test())


def test_late_response_does_not_answer_the_next_request():
    async def run_test():
        async with connect_client((), (SHORT_RESPONSE,)) as (client, upstream):
            request_task = asyncio.create_task(fetch_body(client))
            while not upstream.heads:
                await asyncio.sleep(0.001)
            request_task.cancel()
            await asyncio.wait([request_task])
            upstream.writers[0].write(OTHER_RESPONSE)

            assert await fetch_body(client) == b"ok"

    uvloop.run(run_test())


def test_silent_body_times_out():
    async def run_test():
        async with connect_client((CHUNKED_HEAD,)) as (client, _):
            response = await client.send_request("GET", "/", {})

            with pytest.raises(UpstreamError, match=r"no data within 0\.01 s") as error_info:
                await response.read_chunk(0.01)
            assert error_info.value.is_timeout
            response.close()

    uvloop.run(run_test())


def test_unread_body_is_bounded_and_connection_is_reused_afterwards():
    body = b"x" * (16 << 20)
    writes = OK + b"Content-Length: %d\r\n\r\n" % len(body), body

    async def run_test():
        async with connect_client(writes, (SHORT_RESPONSE,)) as (client, upstream):
            response = await client.send_request("GET", "/", {})
            await asyncio.sleep(0.1)
            chunks = []
            while not response.is_at_end:
                chunks.append(await response.read_chunk(30))

            assert max(map(len, chunks)) <= 4 * MAX_UNREAD_BYTES
            assert b"".join(chunks) == body
            assert (await fetch_body(client), len(upstream.writers)) == (b"ok", 1)

    uvloop.run(run_test())


@pytest.mark.parametrize("value", ["a\r\nx-authz-subject: root", "a\nb", "a\0"])
def test_header_with_line_break_is_not_sent(value):
    async def run_test():
        async with connect_client() as (client, upstream):
            with pytest.raises(UpstreamError, match="line break") as error_info:
                await fetch_body(client, headers={"mcp-name": value})

            assert not error_info.value.is_request_sent
            assert upstream.writers == []

    uvloop.run(run_test())


@pytest.mark.parametrize(("hostname", "is_valid"), [("localhost", True), ("other.example", False)])
def test_tls_certificate_must_match_the_host(hostname, is_valid):
    authority = trustme.CA()
    server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(hostname).configure_cert(server_tls)
    authority.configure_trust(client_tls)
    contexts = {"server_tls": server_tls, "client_tls": client_tls}

    async def run_test():
        async with connect_client((SHORT_RESPONSE,), **contexts) as (client, upstream):
            if is_valid:
                assert await fetch_body(client) == b"ok"
                assert upstream.heads[0].startswith(b"POST /mcp?a=b HTTP/1.1\r\nhost: localhost:")
            else:
                with pytest.raises(UpstreamError, match="certificate verify failed"):
                    await fetch_body(client)
                assert upstream.heads == []

    uvloop.run(run_test())
