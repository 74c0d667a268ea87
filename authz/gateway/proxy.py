"""A streaming reverse proxy to one upstream. The guard has already read the request body."""

import logging
import ssl
from functools import partial

from authz.common.logging import log_event
from authz.common.tracebacks import drop_tracebacks
from authz.gateway.approvals import mark_call_sent
from authz.gateway.connections import CredentialInjector
from authz.gateway.disconnects import DisconnectWatcher
from authz.gateway.errors import (
    build_timeout_error,
    build_upstream_error,
)
from authz.gateway.headers import HeaderFilter
from authz.gateway.http_client.client import UpstreamClient
from authz.gateway.http_client.errors import UpstreamError
from authz.gateway.http_client.response import UpstreamResponse
from authz.gateway.messages import MessageTranslator
from authz.gateway.queries import QueryFilter
from authz.gateway.responses import ProxyResponse, validate_http_method
from authz.gateway.settings import UpstreamSettings
from authz.gateway.truncation import create_truncation_tracker
from authz.guard.identity import Caller, caller
from authz.guard.mcp.errors import (
    GuardError,
)
from authz.guard.middleware.asgi_scope import PROXY_ERROR_SCOPE_KEY, AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send, run_filter
from authz.guard.response_filter import ResponseFilter

UNAUTHORIZED_CAUSE = "the upstream returned 401; check the upstream token"

logger = logging.getLogger("authz.gateway")


class ReverseProxy:
    """Forwards each request to the configured URL, never to the client's own path."""

    def __init__(
        self,
        settings: UpstreamSettings,
        header_filter: HeaderFilter,
        message_translator: MessageTranslator,
        tls_context: ssl.SSLContext,
        injector: CredentialInjector | None = None,
    ) -> None:
        self._logged_url = settings.upstream_url.partition("?")[0]
        self._client = UpstreamClient(settings.upstream_url, tls_context, settings.timeout)
        self._query_filter = QueryFilter(
            settings.resource, settings.upstream_url, settings.pass_query
        )
        self._header_filter = header_filter
        self._injector = injector
        self._timeout = settings.timeout
        self._message_translator = message_translator
        self.last_failure_cause: str | None = None

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        body = (await receive()).get("body", b"")
        if self._injector and not self._injector.prepare_request(scope):
            return await self._injector.serve_placeholder(scope, receive, send)
        proxy_response = ProxyResponse(send, scope["method"], body)
        try:
            with DisconnectWatcher(receive):
                await self._forward_request(scope, body, proxy_response)
        except GuardError as error:
            revision = dict(scope["headers"]).get(b"mcp-protocol-version", b"")
            scope[PROXY_ERROR_SCOPE_KEY] = drop_tracebacks(error)
            await proxy_response.send_error(error, revision)

    async def close(self) -> None:
        self._client.close()

    async def _forward_request(
        self, scope: AsgiScope, body: bytes, proxy_response: ProxyResponse
    ) -> None:
        validate_http_method(scope["method"], body)
        target = self._query_filter.build_target(scope["query_string"])
        current_caller = caller()
        headers = self._header_filter.filter_request_headers(scope["headers"], current_caller)
        upstream_body, select_filter = self._message_translator.translate_request(
            scope["method"], body, proxy_response.request_outline, headers, current_caller
        )
        send_request = partial(
            self._client.send_request,
            scope["method"],
            target,
            body=upstream_body,
            before_send=partial(mark_call_sent, scope),
        )
        response = response_filter = None
        try:
            if injector := self._injector:
                response = await injector.send_request(scope, body, headers, send_request)
            else:
                response = await send_request(headers)
            self._validate_response(response)
            response_filter = select_filter(response.peek_complete_body())
            await self._stream_response(response, proxy_response, current_caller, response_filter)
        except UpstreamError as error:
            raise self._report_failure(error) from None
        finally:
            if response:
                response.close()
            if response_filter:
                response_filter.close()

    def _validate_response(self, response: UpstreamResponse) -> None:
        # Forwarding a 401 would make the client repeat authorization in an endless loop.
        if response.status == 401:
            raise UpstreamError(UNAUTHORIZED_CAUSE)
        if 300 <= response.status < 400:
            location = response.get_header(b"location").partition(b"?")[0][:200]
            # The URL could contain the user's credential.
            target = "another URL" if self._injector else repr(location.decode(errors="replace"))
            raise UpstreamError(
                f"the upstream redirects to {target}; set `upstream` to the final URL"
            )
        if self.last_failure_cause:
            self.last_failure_cause = None
            log_event(logger, "upstream.recovered", upstream=self._logged_url)

    async def _stream_response(
        self,
        response: UpstreamResponse,
        proxy_response: ProxyResponse,
        current_caller: Caller,
        response_filter: ResponseFilter | None,
    ) -> None:
        """Forward `response` to the client. Raise `UpstreamError` if it is incomplete."""
        headers = self._header_filter.filter_response_headers(response.headers, current_caller)
        if response_filter:
            headers = response_filter.filter_headers(response.status, headers)
        await proxy_response.send_headers(response.status, headers)
        truncation_tracker = create_truncation_tracker(response)
        has_more = True
        while has_more:
            # A subscription can be silent indefinitely. The guard ends it when its token expires.
            can_be_silent = not response.is_received and proxy_response.is_subscription
            chunk = await response.read_chunk(None if can_be_silent else self._timeout)
            has_more = not response.is_at_end
            if truncation_tracker:
                truncation_tracker.track_chunk(chunk)
                if not (has_more or truncation_tracker.is_at_boundary):
                    raise UpstreamError("the connection closed inside a message")
            if response_filter:
                chunk = await run_filter(response_filter, chunk, has_more)
            if chunk or not has_more:
                await proxy_response.send_chunk(chunk, has_more)
                del chunk  # A silent stream must not keep its last event in memory.
                if response_filter:
                    response_filter.release_output()

    def _report_failure(self, error: UpstreamError) -> GuardError:
        """Log the cause of `error` unless it was the last one logged. Return the client's error.

        That error omits the cause, which may contain internal host names or IP addresses.
        """
        if (cause := str(error)) != self.last_failure_cause:
            self.last_failure_cause = cause
            log_event(
                logger, "upstream.failed", logging.WARNING, upstream=self._logged_url, cause=cause
            )
        if not error.is_request_sent:
            message = "The MCP server is unavailable. The call did not run."
        elif error.is_timeout:
            message = "The MCP server did not respond in time. The call may have run."
        else:
            message = "The MCP server is unavailable, or its response was invalid."
        return build_timeout_error(message) if error.is_timeout else build_upstream_error(message)
