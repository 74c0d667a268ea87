"""Reading a response body within a size limit and a deadline, for any HTTP library."""

from collections.abc import Callable, Iterable

from authz.common.clock import Deadline


class BodyTooLargeError(Exception):
    """The body exceeds the size limit. `partial_body` contains the bytes that were read."""

    def __init__(self, partial_body: bytes) -> None:
        super().__init__()
        self.partial_body = partial_body


def read_body(
    chunks: Iterable[bytes],
    max_bytes: int,
    *,
    deadline: Deadline | None = None,
    is_complete: Callable[[bytes], bool] | None = None,
) -> bytes:
    """Read `chunks` and return them concatenated.

    `deadline` is checked after each chunk; omit it if the connection enforces a deadline on every
    read. `is_complete` receives the body read so far and returns True to stop early, for a stream
    that the server may keep open.

    Raise `BodyTooLargeError` once the body exceeds `max_bytes`, and `TimeoutError` once `deadline`
    has passed.
    """
    body = bytearray()
    for chunk in chunks:
        body += chunk
        if len(body) > max_bytes:
            raise BodyTooLargeError(bytes(body))
        if deadline is not None:
            deadline.get_remaining_seconds()  # Raises TimeoutError if no time remains.
        if is_complete is not None and is_complete(bytes(body)):
            break
    return bytes(body)
