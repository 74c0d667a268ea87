"""A guard or a gateway process whose responses follow a script in the request.

The cyclic garbage collector is disabled in the process, so a reference cycle is a memory leak.
Arguments: asgi|wsgi|gateway ISSUER PORT TIMEOUTS_JSON.
"""

import asyncio
import gc
import json
import sys
import time
from contextlib import contextmanager

import msgspec
import tomli_w
import uvicorn
from werkzeug.serving import run_simple

from authz.cli import main
from authz.guard import Guard
from authz.guard.middleware import timeouts
from tests.support.gateway import StubUpstream
from tests.support.http import create_http_client
from tests.support.issuer import StubIssuer
from tests.support.mcp_servers import build_mcp_url
from tests.support.middleware import build_rpc_request
from tests.support.processes import Process, allocate_port
from tests.support.tools import REPOSITORY_ROOT

JSON_TYPE, SSE_TYPE = "application/json", "text/event-stream"
POLICY_TOML = '[[rules]]\ntools = ["visible"]\n'
RESULT_TEXT = '{"jsonrpc":"2.0","id":1,"result":{"tools":[]}}'


def build_script(*steps, content_type=JSON_TYPE, method="tools/call", name="visible", padding=""):
    """Return a request whose response performs `steps`.

    A step is a text to send, seconds to sleep, [text, repeat count], or None to raise an error.
    """
    return build_rpc_request(
        method, name=name, steps=steps, content_type=content_type, arguments={"padding": padding}
    )


def build_list_script(mebibytes, content_type=JSON_TYPE):
    """Return a request for a list of `mebibytes` MiB, which has one hidden tool."""
    item = '{"name":"visible","description":"%s"},' % ("x" * 988)
    prefix, suffix = ("event: message\ndata: ", "\n\n") if content_type == SSE_TYPE else ("", "")
    return build_script(
        prefix + '{"jsonrpc":"2.0","id":1,"result":{"tools":[',
        [item * 64, 16 * mebibytes],
        '{"name":"hidden"}]}}' + suffix,
        content_type=content_type,
        method="tools/list",
    )


def parse_script(body):
    """Return the content type, and an iterator of chunks and sleep durations."""
    params = json.loads(body)["params"]

    def iter_steps(steps):
        for step in steps:
            if step is None:
                raise OSError("The script ends the response here.")
            if isinstance(step, list):
                yield from (step[0].encode() for _ in range(step[1]))
            else:
                yield step.encode() if isinstance(step, str) else step

    return params["content_type"], iter_steps(params["steps"])


def iter_chunks(steps):
    for step in steps:
        if isinstance(step, bytes):
            yield step
        else:
            time.sleep(step)


async def asgi_app(scope, receive, send):
    content_type, steps = parse_script((await receive())["body"])
    headers = [(b"content-type", content_type.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for step in steps:
        if isinstance(step, bytes):
            await send({"type": "http.response.body", "body": step, "more_body": True})
        await asyncio.sleep(0 if isinstance(step, bytes) else step)
    await send({"type": "http.response.body"})


def wsgi_app(environ, start_response):
    content_type, steps = parse_script(environ["wsgi.input"].read())
    start_response("200 OK", [("Content-Type", content_type)])
    return iter_chunks(steps)


class ScriptedServer:
    def __init__(self, kind, issuer, upstream, port, process):
        self.kind, self.issuer, self.upstream = kind, issuer, upstream
        self.port, self.process = port, process
        self.url = build_mcp_url(port)

    def build_headers(self, **claims):
        token = self.issuer.issue_token(aud=self.url, **claims)
        return {"Authorization": f"Bearer {token}", "Content-Type": JSON_TYPE}

    @contextmanager
    def open_response(self, script, **claims):
        with (
            create_http_client(timeout=60) as client,
            client.stream(
                "POST",
                self.url,
                content=msgspec.json.encode(script),
                headers=self.build_headers(**claims),
            ) as response,
        ):
            yield response

    def send_script(self, script, **claims):
        with self.open_response(script, **claims) as response:
            response.read()
            return response

    def run_upstream_script(self, handler):
        content_type, steps = parse_script(handler.request_body)
        self.upstream.requests.clear()
        handler.start_stream(content_type)
        for chunk in iter_chunks(steps):
            handler.write_chunk(chunk)
        handler.write_chunk(b"")


@contextmanager
def run_scripted_server(kind, directory, upstream_timeout=300, **timeout_overrides):
    """Yield a ScriptedServer. `timeout_overrides` replace constants of the `timeouts` module."""
    port = allocate_port()
    (directory / "policy.toml").write_text(POLICY_TOML)
    with StubIssuer() as issuer, StubUpstream() as upstream:
        server_table = {
            "resource": build_mcp_url(port),
            "upstream": upstream.url,
            "policy": "policy.toml",
            "timeout": upstream_timeout,
        }
        settings = {"issuer": issuer.url, "servers": [server_table]}
        (directory / "gateway.toml").write_text(tomli_w.dumps(settings))
        arguments = kind, issuer.url, port, json.dumps(timeout_overrides)
        with Process(
            *(sys.executable, "-m", __name__, *arguments),
            port=port,
            cwd=directory,
            env={"PYTHONPATH": str(REPOSITORY_ROOT)},
        ) as process:
            server = ScriptedServer(kind, issuer, upstream, port, process)
            upstream.responder = server.run_upstream_script
            process.wait_until(lambda: server.send_script(build_script(RESULT_TEXT)).is_success)
            yield server


if __name__ == "__main__":
    kind, issuer_url, port, timeouts_json = sys.argv[1:]
    vars(timeouts).update(json.loads(timeouts_json))
    gc.disable()
    if kind == "gateway":
        main(["gateway", "--port", port])
    guard = Guard(issuer_url, build_mcp_url(port), "policy.toml")
    if kind == "asgi":
        uvicorn.run(guard.asgi(asgi_app), port=int(port), lifespan="off", log_level="warning")
    else:
        run_simple("127.0.0.1", int(port), guard.wsgi(wsgi_app), threaded=True)
