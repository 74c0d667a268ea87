"""The gateway compared with a direct call and nginx, and its memory with many open streams.

The proxy runs on a dedicated core. The load generator, the upstream and the authorization server,
which receives the activity reports, share another core.
"""

import asyncio
import json
import re
import resource
import statistics
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from benchmarks.load import (
    LOAD_CORE,
    SERVER_CORE,
    LoadPlan,
    LoadRequest,
    Schedule,
    format_rate,
    pin_to_core,
    run_interleaved_plans,
    run_load,
)
from benchmarks.server import BenchmarkServer, run_server
from tests.support.auth_server import NOTES_RESOURCE
from tests.support.gateway import start_gateway
from tests.support.mcp_servers import build_mcp_url
from tests.support.middleware import build_rpc_request, build_stateless_request, build_tool_call
from tests.support.processes import Process, allocate_port
from tests.support.tools import NODE_TESTS_DIRECTORY, require_node, require_program

STREAM_COUNT = 1000
# The number of events that each stream must deliver. The upstream sends one event per second.
EVENTS_PER_STREAM = 5
NOOP_UPSTREAM_PATH = Path(__file__).with_name("peers") / "noop_upstream.mjs"
POLICY_TOML = 'scopes = ["notes:read"]\n[[rules]]\ntools = ["add_*"]\n'
SMALL_CALL = build_tool_call("add_note", note_id="n1")
# The no-op upstream answers this tool with an event stream, as the SDKs do by default.
STREAMED_CALL = build_tool_call("add_streamed_note", text='Buy "Müsli".\n' * 50)
NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
  access_log access.log combined buffer=64k;
  client_body_temp_path temp; proxy_temp_path temp;
  fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
  keepalive_requests 10000000;
  upstream mcp { server 127.0.0.1:%d; keepalive 64; keepalive_timeout 2s; }
  server {
    listen 127.0.0.1:%d;
    location / {
      proxy_pass http://mcp; proxy_http_version 1.1; proxy_buffering off;
      proxy_set_header Connection "";
    }
  }
}
"""


class ProxySetup:
    """An upstream, proxied by nginx and by the gateway. `ports` maps their labels to ports."""

    def __init__(self, server: BenchmarkServer, script_path: Path, cleanup: ExitStack) -> None:
        directory, self._access_token = server.auth_server.directory, server.tokens["access_token"]
        self.ports = {
            "Direct": allocate_port(),
            "nginx": allocate_port(),
            "authz gateway": allocate_port(),
        }
        upstream_port, nginx_port, gateway_port = self.ports.values()
        (directory / "policy.toml").write_text(POLICY_TOML)
        (directory / "nginx.conf").write_text(NGINX_CONFIG_TEMPLATE % (upstream_port, nginx_port))
        gateway_options = (
            "--issuer",
            server.auth_server.issuer,
            "--resource",
            NOTES_RESOURCE,
            "--upstream",
            build_mcp_url(upstream_port),
            "--policy",
            "policy.toml",
        )
        with pin_to_core(LOAD_CORE):
            cleanup.enter_context(
                Process(require_node(), script_path, upstream_port, port=upstream_port)
            )
        with pin_to_core(SERVER_CORE):
            nginx_options = "-p", directory, "-c", "nginx.conf", "-e", "stderr"
            cleanup.enter_context(
                Process(require_program("nginx"), *nginx_options, port=nginx_port)
            )
            self.gateway = start_gateway(
                gateway_port, *gateway_options, cwd=directory, env=server.reporting_environment
            )
            cleanup.enter_context(self.gateway)

    def build_request(self, message: dict[str, object]) -> LoadRequest:
        body, headers = build_stateless_request(message)
        headers |= {
            "Authorization": f"Bearer {self._access_token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        return LoadRequest("POST", "/mcp", headers, json.dumps(body))


def measure_tool_calls(
    label: str, setup: ProxySetup, schedule: Schedule, call: dict[str, object] = SMALL_CALL
) -> None:
    request = setup.build_request(call)
    plans = {
        name: LoadPlan(port, [request], "Added n1", unique_matches=False)
        for name, port in setup.ports.items()
    }
    concurrent_results = run_interleaved_plans(
        {name: lambda plan=plan: plan for name, plan in plans.items()}, schedule, ["Direct"]
    )
    serial_latencies = [
        {
            name: run_load(plan, 1, connection_count=1).median_latency_ms
            for name, plan in plans.items()
        }
        for _ in range(schedule.rounds)
    ]
    print(f"{label:<34}{'16 clients':>12}{'1 client':>15}  overhead (min to max)")
    for name in plans:
        latency = statistics.median(latencies[name] for latencies in serial_latencies)
        overheads = [latencies[name] - latencies["Direct"] for latencies in serial_latencies]
        overhead_summary = (
            f"{statistics.median(overheads):.3f} ms ({min(overheads):.3f} to {max(overheads):.3f})"
        )
        overhead_column = "" if name == "Direct" else overhead_summary
        rate = format_rate(concurrent_results[name])
        print(f"  {name:<32}{rate:>12}{latency:>12.3f} ms  {overhead_column}", flush=True)


async def measure_stream_memory(setup: ProxySetup) -> None:
    request = setup.build_request(
        build_rpc_request("subscriptions/listen", notifications={"toolsListChanged": True})
    )
    url = build_mcp_url(setup.ports["authz gateway"])

    async def open_stream(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        response = await session.post(url, data=request.body, headers=request.headers)
        for _ in range(EVENTS_PER_STREAM):
            if b"list_changed" not in await response.content.readuntil(b"\n\n"):
                raise SystemExit(f"A stream ended early, with status {response.status}.")
        return response

    rss_megabytes = read_rss_megabytes(setup.gateway)
    print(f"{'Resident memory of all gateway processes':<58}{rss_megabytes:>9} MB")
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.timeout(120):
        streams = await asyncio.gather(*(open_stream(session) for _ in range(STREAM_COUNT)))
        rss_megabytes = read_rss_megabytes(setup.gateway)
        if any(stream.closed for stream in streams):
            raise SystemExit("A stream was closed before the memory was measured.")
        label = f"With {STREAM_COUNT:,} open streams, each delivering events"
        print(f"{label:<58}{rss_megabytes:>9} MB")


def read_rss_megabytes(process: Process) -> int:
    parent_pid = process.popen.pid
    child_pids = Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text().split()
    process_statuses = (
        Path(f"/proc/{pid}/status").read_text() for pid in (parent_pid, *child_pids)
    )
    return sum(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) for status in process_statuses) // 1024


def main(schedule: Schedule = Schedule()) -> None:  # noqa: B008
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 4 * STREAM_COUNT), hard_limit))
    with run_server(LOAD_CORE) as server:
        with ExitStack() as cleanup:
            setup = ProxySetup(server, NOOP_UPSTREAM_PATH, cleanup)
            measure_tool_calls("No-op upstream", setup, schedule)
            measure_tool_calls("No-op upstream, streamed", setup, schedule, STREAMED_CALL)
            asyncio.run(measure_stream_memory(setup))
        with ExitStack() as cleanup:
            setup = ProxySetup(server, NODE_TESTS_DIRECTORY / "plain_notes.mjs", cleanup)
            measure_tool_calls("TypeScript SDK upstream", setup, schedule)


if __name__ == "__main__":
    main()
