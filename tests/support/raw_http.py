"""A raw HTTP/1.1 client, for malformed or incomplete requests that libraries cannot send."""

import http.client
import itertools
import select
import socket
from contextlib import suppress
from dataclasses import dataclass


@dataclass
class RawHttpResponse:
    status: int
    headers: object
    text: str


class RawHttpConnection:
    """A single request to a loopback port. The constructor sends the request line and headers."""

    def __init__(self, port, target, headers=None, method="POST"):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        fields = {"Host": f"127.0.0.1:{port}"} | (headers or {})
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.send_bytes(f"{method} {target} HTTP/1.1\r\n{header_lines}\r\n".encode())

    @property
    def has_response(self):
        return self._poll_for_response(select.POLLIN, 0)

    def _poll_for_response(self, events, timeout):
        poller = select.poll()
        poller.register(self.socket, events)
        return any(
            ready_events != select.POLLOUT for _, ready_events in poller.poll(timeout * 1000)
        )

    def send_bytes(self, *parts):
        """Send `parts`, stopping early if the server responds or disconnects. Return `self`."""
        with suppress(ConnectionError):
            for unsent_bytes in map(memoryview, parts):
                while unsent_bytes and not self._poll_for_response(
                    select.POLLIN | select.POLLOUT, 60
                ):
                    unsent_bytes = unsent_bytes[self.socket.send(unsent_bytes) :]
        return self

    def send_chunks(self, chunks):
        for chunk in itertools.chain(chunks, [b""]):
            if self.send_bytes(b"%x\r\n%s\r\n" % (len(chunk), chunk)).has_response:
                break
        return self

    def read_response(self):
        with self, http.client.HTTPResponse(self.socket) as response:
            response.begin()
            return RawHttpResponse(response.status, response.headers, response.read().decode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


def post_with_content_length(port, target, headers, body, content_length=None):
    """Post `body` and return the response. `content_length` can exceed `len(body)`."""
    connection = RawHttpConnection(
        port, target, headers | {"Content-Length": content_length or len(body)}
    )
    return connection.send_bytes(body).read_response()


def post_chunked(port, target, headers, chunks):
    connection = RawHttpConnection(port, target, headers | {"Transfer-Encoding": "chunked"})
    return connection.send_chunks(chunks).read_response()


def generate_gigabyte_chunks():
    return itertools.repeat(b"x" * (1 << 20), 1024)
