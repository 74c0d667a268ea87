"""Tests of `IssuerClient` against a server that sends scripted raw responses."""

import socket
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from authz.errors import ServiceUnavailableError
from authz.guard.issuer.client import IssuerClient
from authz.protocol.revocation_feed import MAX_FEED_BYTES


def build_ok_response(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


@contextmanager
def serve_responses(*responses_by_connection, timeout=30):
    """Yield a function that fetches the revocation feed from a scripted server.

    Each item of `responses_by_connection` lists the raw responses to send on one connection.
    """

    def accept_connections():
        for responses in responses_by_connection:
            with suppress(OSError), listener.accept()[0] as peer_socket:
                for response in responses:
                    peer_socket.recv(4096)
                    for chunk in [response] if isinstance(response, bytes) else response:
                        peer_socket.sendall(chunk)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=accept_connections, daemon=True).start()
        with closing(IssuerClient(url, None, None, timeout)) as issuer_client:
            yield lambda: issuer_client.fetch_bytes(f"{url}/feed", {"nonce": "n"})


def test_connection_is_reused_and_reopened_after_server_closes():
    chunked_response = (
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nb\r\n1\r\nb\r\n0\r\n\r\n"
    )

    with serve_responses(
        [build_ok_response(b"a"), chunked_response, build_ok_response(b"c")],
        [build_ok_response(b"d")],
    ) as fetch_feed:
        assert [fetch_feed() for _ in range(4)] == [b"a", b"bb", b"c", b"d"]


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (build_ok_response(b"x" * (MAX_FEED_BYTES + 1)), "exceeds the limit of"),
        (
            b"HTTP/1.1 302 Found\r\nLocation: /other\r\nContent-Length: 1\r\n\r\nx",
            "returned HTTP 302",
        ),
        (b"SSH-2.0\x1b[2J\r\n", r"Cannot reach .*SSH-2\.0\\x1b"),
        (b"", "Cannot reach"),
        (build_ok_response(b"complete")[:-1], "was truncated"),
    ],
    ids=["too long", "redirect", "not HTTP", "empty", "truncated"],
)
def test_invalid_response_raises_and_does_not_affect_next_request(response, expected_message):
    with serve_responses([response], [build_ok_response(b"next")]) as fetch_feed:
        with pytest.raises(ServiceUnavailableError, match=expected_message):
            fetch_feed()
        assert fetch_feed() == b"next"


@pytest.mark.parametrize(
    ("prefix", "repeated_chunk"),
    [
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nSlow: ", b"x"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"Trailer: x\r\n"),
        (b"HTTP/1.1 200 OK\r\n\r\n", b"x"),
    ],
    ids=["interim responses", "header", "trailers", "body"],
)
def test_timeout_applies_to_every_part_of_response(prefix, repeated_chunk):
    response_finished = threading.Event()

    def generate_slow_response():
        yield prefix
        for _ in range(2000):
            response_finished.wait(0.005)
            yield repeated_chunk
        response_finished.set()

    with (
        serve_responses([generate_slow_response()], timeout=0.1) as fetch_feed,
        pytest.raises(ServiceUnavailableError, match="timed out"),
    ):
        fetch_feed()

    assert not response_finished.is_set()
