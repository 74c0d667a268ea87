"""One connection to an upstream, which carries one request at a time."""

import asyncio
from collections.abc import Callable
from typing import cast

from authz.gateway.http_client.errors import UpstreamError
from authz.gateway.http_client.parser import HttpResponseParser
from authz.gateway.http_client.response import UpstreamResponse

# With another status, an upstream may have left the request's body unread, which would prefix the
# next caller's request. It may also send a body that status 204 or 304 forbids.
_REUSABLE_STATUSES = frozenset({200, 202})


class UpstreamConnection(asyncio.Protocol):
    """Calls `on_idle` when it can carry another request.

    Callers share connections. Any data outside the response to the current request therefore closes
    the connection, because another caller would receive it.
    """

    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[[UpstreamConnection], None]) -> None:
        self._on_idle = on_idle
        self.loop = asyncio.get_running_loop()
        # None while no response is expected.
        self._parser: HttpResponseParser | None = None

    def send_request(self, head: bytes, body: bytes) -> UpstreamResponse:
        response = UpstreamResponse(self.transport, self.loop)
        self._parser = HttpResponseParser(response)
        self.transport.writelines((head, body))
        return response

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (parser := self._parser) is None:
            self.transport.abort()
            return
        try:
            parser.parse_data(data)
        except UpstreamError as error:
            self._parser = None
            parser.response.end_body(str(error))
            self.transport.abort()
            return
        if parser.is_complete:
            self._parser = None
            parser.response.end_body()
            if (
                parser.is_persistent
                and parser.response.status in _REUSABLE_STATUSES
                # An upstream can respond before it has read the request's body.
                and not self.transport.get_write_buffer_size()
            ):
                self._on_idle(self)
            else:
                self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._parser is not None:
            response, self._parser = self._parser.response, None
            is_complete = exc is None and response.status and response.is_close_delimited
            response.end_body(None if is_complete else "the connection closed during the response")
