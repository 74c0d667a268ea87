"""Loopback HTTP servers that run in a thread of the test process."""

import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from werkzeug.serving import WSGIRequestHandler, make_server


def _start_in_thread(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()


class LoopbackHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class LoopbackServer(ThreadingHTTPServer):
    """An HTTP server that runs from construction until `__exit__`.

    Request handlers access the instance as `self.server`.
    """

    request_queue_size = 256

    def __init__(self, handler_class, tls_context=None):
        super().__init__(("127.0.0.1", 0), handler_class)
        self.tls_context, self.port = tls_context, self.server_port
        self.origin = f"http{'s' * bool(tls_context)}://127.0.0.1:{self.port}"
        _start_in_thread(self)

    def finish_request(self, request, client_address):
        # The TLS handshake runs in the connection's thread, so an idle client cannot block other
        # connections.
        with (
            self.tls_context.wrap_socket(request, server_side=True)
            if self.tls_context
            else request as stream
        ):
            super().finish_request(stream, client_address)

    def handle_error(self, request, client_address):
        """Ignore OSError, which means that the client disconnected or rejected the certificate."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _WsgiHandler(WSGIRequestHandler):
    disable_nagle_algorithm = True

    def log(self, *_):
        pass


@contextmanager
def serve_wsgi_app(app, port=0, tls_context=None):
    """Serve `app` in a thread, and yield the port. If `tls_context` is set, serve HTTPS."""
    options = {"threaded": True, "request_handler": _WsgiHandler, "ssl_context": tls_context}
    with make_server("127.0.0.1", port, app, **options) as server:
        _start_in_thread(server)
        try:
            yield server.port
        finally:
            server.shutdown()
