"""Runs code on an event loop in the test process, as a worker of `authz serve` does."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import uvloop
from granian.net import SocketSpec

from authz.common.concurrency import enable_greenlets, run_sync
from authz.http.listener import ListenAddress
from authz.server.runtime.server import create_rsgi_server
from authz.server.settings.server import ServerSettings
from tests.support.blocking_calls import record_blocking_calls
from tests.support.processes import wait_until


def run_on_event_loop(*functions):
    """Run `functions` as concurrent requests. Return each one's result or exception."""

    async def run_functions():
        enable_greenlets()
        return await asyncio.gather(*map(run_sync, functions), return_exceptions=True)

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(uvloop.run, run_functions()).result()


def _skip_bind_check(server):
    """Keep Granian from binding a socket that it never uses or closes on Linux.

    With one such socket per test, descriptors would exceed 1023, the limit of `select.select`.
    """
    server._ssp = SocketSpec(server.bind_addr, server.bind_port, server.backlog)
    server._init_shared_socket = lambda: None


@contextmanager
def serve_with_production_adapter(handle_request, port):
    """Serve `handle_request` on `port` from a thread, with the HTTP server of `authz serve`.

    Fail at exit if the server's code made a blocking call on the event loop.
    """
    address = ListenAddress("127.0.0.1", port)
    address.require_port_available()
    server, loop = (
        create_rsgi_server(handle_request, address, ServerSettings()),
        uvloop.new_event_loop(),
    )
    if sys.platform == "linux":
        _skip_bind_check(server)

    def serve():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.serve())

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        wait_until(address.is_listening)
        with record_blocking_calls(thread) as blocking_calls:
            yield
        assert not blocking_calls, "The event loop was blocked:\n" + "\n".join(blocking_calls)
    finally:
        loop.call_soon_threadsafe(server.stop)
        thread.join(30)
