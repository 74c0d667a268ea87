"""A load generator that alternates between servers in 40 ms slices, to detect small differences.

CPU speed can drift by several percent within one second, which is wrk's minimum duration.
"""

import re
import selectors
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from benchmarks.load import CONNECTION_COUNT, LOAD_CORE, LoadRequest, pin_to_core
from tests.support.processes import Process

SLICE_SECONDS = 0.04
_CONTENT_LENGTH_PATTERN = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)


def serialize_request(request: LoadRequest) -> bytes:
    body = (request.body or "").encode()
    headers = {"Host": "127.0.0.1:1", **request.headers, "Content-Length": len(body)}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{request.method} {request.path} HTTP/1.1\r\n{header_lines}\r\n".encode() + body


class LoadTarget:
    """A set of connections to a server. Responses must have status 200 and `expected_bytes`."""

    def __init__(
        self, process: Process, port: int, requests: Iterator[bytes], expected_bytes: bytes
    ) -> None:
        self._pid = process.popen.pid
        self._requests = requests
        self._expected_bytes = expected_bytes
        self._selector = selectors.DefaultSelector()
        self._connections = [
            socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTION_COUNT)
        ]
        for connection in self._connections:
            self._selector.register(connection, selectors.EVENT_READ, bytearray())
        self.response_count = 0

    def close(self) -> None:
        self._selector.close()
        for connection in self._connections:
            connection.close()

    def read_cpu_seconds(self) -> float:
        """Return the CPU time of all server threads and workers, including time between slices."""
        worker_pids = Path(f"/proc/{self._pid}/task/{self._pid}/children").read_text().split()
        # The expression computes clock_getcpuclockid(3), which Python does not expose.
        return sum(time.clock_gettime(~int(pid) << 3 | 2) for pid in (self._pid, *worker_pids))

    def run_slice(self) -> None:
        """Send requests for SLICE_SECONDS, then wait for the pending responses."""
        start_time, pending_count = time.perf_counter(), len(self._connections)
        for connection in self._connections:
            connection.sendall(next(self._requests))
        while pending_count:
            for key, _ in self._selector.select(30) or _abort_run(b"timeout after 30 s"):
                key.data.extend(key.fileobj.recv(1 << 16) or _abort_run(b"connection closed"))
                if self._consume_response(key.data):
                    if time.perf_counter() < start_time + SLICE_SECONDS:
                        key.fileobj.sendall(next(self._requests))
                    else:
                        pending_count -= 1

    def _consume_response(self, buffer: bytearray) -> bool:
        """Validate, count and clear the response in `buffer`. Return False if it is incomplete."""
        head, separator, body = buffer.partition(b"\r\n\r\n")
        if not separator:
            return False
        if len(body) < int((_CONTENT_LENGTH_PATTERN.search(head) or _abort_run(buffer))[1]):
            return False
        if not head.startswith(b"HTTP/1.1 200") or self._expected_bytes not in body:
            _abort_run(buffer)
        buffer.clear()
        self.response_count += 1
        return True


def measure_rates(targets: Sequence[LoadTarget], seconds: float) -> list[float]:
    """Send requests to each of `targets` for about `seconds`. Return responses per CPU second."""
    with pin_to_core(LOAD_CORE):
        start_cpu_times = [target.read_cpu_seconds() for target in targets]
        for target in targets:
            target.response_count = 0
        deadline = time.monotonic() + seconds * len(targets)
        while time.monotonic() < deadline:
            for target in targets:
                target.run_slice()
        return [
            target.response_count / (target.read_cpu_seconds() - start_cpu_time)
            for target, start_cpu_time in zip(targets, start_cpu_times, strict=True)
        ]


def _abort_run(detail: bytes | bytearray) -> NoReturn:
    raise SystemExit(f"Invalid or missing response: {bytes(detail[:400])!r}")
