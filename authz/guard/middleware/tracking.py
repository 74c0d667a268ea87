"""The ASGI and WSGI adapters that measure a response for the pipeline's observers."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from authz.guard.pipeline.completion import RequestResult, restrict_encodings
from authz.guard.pipeline.pipeline import Pipeline
from authz.guard.pipeline.request import RequestContext

AsgiEvent = MutableMapping[str, Any]
Send = Callable[[AsgiEvent], Awaitable[None]]


def track_asgi_event(result: RequestResult, event: AsgiEvent) -> None:
    """Record in `result` the `event` that is about to be sent to the client."""
    event_type = event["type"]
    if event_type == "http.response.body":
        result.track_chunk(event.get("body", b""), event.get("more_body", False))
    elif event_type == "http.response.start":
        result.http_status, result.headers = event["status"], event.get("headers", ())
    elif result.http_status and not result.is_complete:
        result.is_body_hidden = True
        result.track_chunk(b"", False)


def wrap_asgi_send(result: RequestResult | None, send: Send) -> Send:
    """Return a `send` that records in `result` a response that the guard generates."""
    if result is None:
        return send

    def track_and_send(event: AsgiEvent) -> Awaitable[None]:
        track_asgi_event(result, event)
        return send(event)

    return track_and_send


class WsgiTracker:
    """Measures one WSGI response, and completes the request when the server closes it."""

    def __init__(
        self, pipeline: Pipeline, request: RequestContext, start_response: StartResponse
    ) -> None:
        self._pipeline, self._request = pipeline, request
        self._server_start_response = start_response
        self._result = pipeline.begin_request()
        self._chunks: Iterable[bytes] | None = None

    def run_handler(
        self,
        handler: Callable[[WSGIEnvironment, StartResponse, RequestContext], Iterable[bytes]],
        environ: WSGIEnvironment,
    ) -> Iterable[bytes]:
        """Call `handler`, and return the iterable for the WSGI server."""
        if accepted := environ.get("HTTP_ACCEPT_ENCODING"):
            restricted = restrict_encodings(accepted.encode("latin-1", "replace"))
            environ["HTTP_ACCEPT_ENCODING"] = restricted.decode("latin-1")
        try:
            chunks = handler(environ, self._start_response, self._request)
            if type(chunks) is not list:
                self._chunks = chunks
                return self
            for chunk in chunks[:-1]:
                self._result.track_chunk(chunk, True)
            self._result.track_chunk(chunks[-1] if chunks else b"", False)
            return chunks
        finally:
            if self._chunks is None:
                self._pipeline.complete_request(self._request, self._result)

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None, /
    ) -> Callable[[bytes], object]:
        result = self._result
        result.http_status = int(status[:3])
        result.headers = [(name.encode(), value.encode()) for name, value in headers]
        if exc_info:
            write = self._server_start_response(status, headers, exc_info)
        else:
            write = self._server_start_response(status, headers)

        def write_chunk(chunk: bytes) -> None:
            try:
                write(chunk)
            except OSError:
                result.track_cancellation()
                raise
            result.track_chunk(chunk, True)

        return write_chunk

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks or ():
            self._result.track_chunk(chunk, True)
            yield chunk
        self._result.track_chunk(b"", False)

    def close(self) -> None:
        chunks, self._chunks = self._chunks, None
        if chunks is None:
            return
        try:
            if close := getattr(chunks, "close", None):
                close()
        finally:
            # A server stops iterating early only after an exception or a disconnect.
            if not self._request.has_failed:
                self._result.track_cancellation()
            self._pipeline.complete_request(self._request, self._result)
