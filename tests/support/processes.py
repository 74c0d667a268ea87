"""Helpers for subprocesses, loopback port allocation and polling."""

import fcntl
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# Allocating a port locks the byte at that offset, so parallel test processes get distinct ports.
_port_lock_file = Path(tempfile.gettempdir(), f"authz-test-ports-{os.getuid()}").open("a")  # noqa: SIM115
# These ports are below the kernel's ephemeral port range, and above 10080, the highest port that
# browsers refuse (Fetch Standard, "Port blocking").
_candidate_ports = iter(range(10081, 32000))


def allocate_port():
    for port in _candidate_ports:
        with socket.socket() as probe_socket, suppress(OSError):
            fcntl.lockf(_port_lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe_socket.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("All candidate ports (10081 to 31999) are in use.")


def wait_until(predicate, timeout=30, description="the condition"):
    """Poll `predicate` and return its first truthy result. Fail after `timeout` seconds."""
    deadline, interval = time.monotonic() + timeout, 0.002
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(interval)
        interval = min(1.5 * interval, 0.05)
    return result


def is_listening(port):
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex(("127.0.0.1", port)) == 0


def build_clean_environment(**overrides):
    inherited_variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AUTHZ_", "OTEL_"))
    }
    offline_variables = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off"}
    return inherited_variables | offline_variables | {"PYTHONUNBUFFERED": "1"} | overrides


class Process:
    """A subprocess in a new process group. The constructor waits until `port`, if set, is open.

    If the descriptor `output` is set, it receives the standard output and the standard error.
    """

    def __init__(self, *command, port=None, cwd=None, env=None, output=None):
        self._output_file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env=build_clean_environment(**env or {}),
            stdin=subprocess.DEVNULL,
            stdout=output or self._output_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        if port is not None:
            self.wait_until(lambda: is_listening(port))

    @property
    def output(self):
        file_descriptor = self._output_file.fileno()
        return os.pread(file_descriptor, os.fstat(file_descriptor).st_size, 0).decode(
            errors="replace"
        )

    def read_complete_output(self):
        """Return the output after it has stopped growing, for an assertion that a text is absent.

        The server and the guard write their logs in background threads, at least every 0.1 s.
        """
        previous_output, deadline = None, time.monotonic() + 5
        while (output := self.output) != previous_output and time.monotonic() < deadline:
            previous_output = output
            time.sleep(0.15)
        return output

    def wait_until(self, predicate):
        try:
            wait_until(lambda: self.popen.poll() is not None or predicate(), 60, "the process")
            assert self.popen.poll() is None, "the process exited"
        except AssertionError as error:
            self.kill()
            raise AssertionError(f"{error}:\n{self.output}") from None

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def stop(self):
        """Send SIGTERM, then SIGKILL after at most 30 seconds, and return the exit status."""
        self.popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(30)
        self.kill()
        return self.popen.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
