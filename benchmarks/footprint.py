"""Startup time, and the resident memory of a server worker."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.load import LoadPlan, build_form_request, run_load
from benchmarks.server import BenchmarkServer, run_server
from tests.support.http import create_http_client
from tests.support.processes import Process, allocate_port


def print_duration(label: str, action: Callable[[], object], round_count: int = 5) -> None:
    """Call `action` `round_count` times, and print the median, minimum and maximum duration."""
    durations = []
    for _ in range(round_count):
        start_time = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start_time)
    duration_range = f"({min(durations):.2f} to {max(durations):.2f})"
    print(f"{label:<58}{statistics.median(durations):>9.2f} s  {duration_range}", flush=True)


def start_server_in_empty_directory() -> None:
    port = allocate_port()
    command = sys.executable, "-m", "authz", "serve", "--port", port
    with TemporaryDirectory() as directory, Process(*command, port=port, cwd=directory):
        create_http_client().get(f"http://127.0.0.1:{port}/readyz").raise_for_status()


def print_worker_memory(label: str, server: BenchmarkServer) -> None:
    """Print the resident set size of the largest worker of `server`."""
    parent_pid = server.process.popen.pid
    worker_pids = Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text().split()
    process_statuses = (Path(f"/proc/{pid}/status").read_text() for pid in worker_pids)
    megabytes = (
        max(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) for status in process_statuses) // 1024
    )
    print(f"{label:<58}{megabytes:>9} MB")


def send_requests(min_count: int, build_plan: Callable[[], LoadPlan]) -> None:
    """Run plans from `build_plan`, 10 seconds each, until `min_count` requests have completed."""
    completed_count = 0
    while completed_count < min_count:
        completed_count += int(run_load(build_plan(), 10).requests_per_second * 10)


def main(request_count: int) -> None:
    for label, arguments in (
        ("authz --help", "-m authz --help"),
        ("import authz.guard", "-c __import__('authz.guard')"),
    ):
        command = [sys.executable, *arguments.split()]
        print_duration(label, lambda command=command: subprocess.check_output(command))
    print_duration(
        "authz serve in an empty directory, until ready", start_server_in_empty_directory
    )
    with run_server() as server:
        print_worker_memory("Worker memory after one sign-in", server)
        send_requests(request_count, server.build_client_credentials_plan)
        print_worker_memory(f"After issuing {request_count:,} tokens", server)
        # The token endpoint does not fetch the metadata of a client that no user has authorized.
        request = build_form_request(
            "/token", grant_type="refresh_token", client_id="https://a.invalid/COUNTER"
        )
        plan = LoadPlan(
            server.port, [request], "invalid_grant", unique_matches=False, expected_status=400
        )
        send_requests(request_count, lambda: plan)
        print_worker_memory(f"After {request_count:,} distinct client URLs", server)
