"""Runs the application for an authorized ASGI request, and records how it ended."""

import asyncio
import functools
import sys
from typing import Any

from authz.guard.connections.credentials import current_credentials
from authz.guard.identity import current_caller
from authz.guard.mcp.errors import INTERNAL_ERROR, GuardError
from authz.guard.middleware.asgi_monitor import StreamMonitor
from authz.guard.middleware.asgi_scope import (
    ACCEPT_ENCODING_HEADER,
    PROXY_ERROR_SCOPE_KEY,
    AsgiApp,
    AsgiScope,
    remove_header,
    replace_header,
)
from authz.guard.middleware.asgi_stream import (
    AsgiStream,
)
from authz.guard.pipeline.event_ids import LAST_EVENT_ID_HEADER


class ResponseOverride(Exception):
    """Raised by the gateway before it responds, so that the guard sends `error` unfiltered."""

    def __init__(self, error: GuardError) -> None:
        super().__init__(error.reason)
        self.error = error


async def dispatch_request(
    app: AsgiApp, scope: AsgiScope, stream: AsgiStream, monitor: StreamMonitor
) -> None:
    """Run `app` with the current caller set, until it returns or `stream` is aborted."""
    request = stream.request
    is_response_parsed = stream.response_filter or request.connection_names
    if is_response_parsed and ACCEPT_ENCODING_HEADER in request.headers:
        # The guard must parse this response, so the application must not compress it.
        remove_header(scope, ACCEPT_ENCODING_HEADER)
    if last_event_id := request.last_event_id:
        replace_header(scope, LAST_EVENT_ID_HEADER, last_event_id)
    verified_token = request.verified_token
    assert verified_token is not None
    sdk_user = verified_token.sdk_user
    # The MCP SDK takes a second to import, so it is used only if the application has imported it.
    if sdk_user is None and "mcp.server" in sys.modules:
        sdk_user = _import_sdk_user_class()(verified_token.token, verified_token.caller)
        verified_token.sdk_user = sdk_user
    if sdk_user is not None:
        scope["user"], scope["auth"] = sdk_user, sdk_user.auth
        user_reset_token = sdk_user.context_variable.set(sdk_user)
    caller_reset_token = current_caller.set(verified_token.caller)
    if (credentials := request.credentials) is not None:
        credentials_reset_token = current_credentials.set(credentials)
    monitor.add_stream(stream)
    try:
        await app(scope, stream.receive, stream.send)
    except asyncio.CancelledError:
        if stream.result is not None:
            stream.result.track_cancellation()
        # Suppress only the cancellation that `stream.abort` requested.
        if stream.error is None or stream.count_cancellations() > 1:
            raise
    except ResponseOverride as override:
        stream.error = override.error
    except Exception:
        _record_app_exception(stream)
        raise
    finally:
        if PROXY_ERROR_SCOPE_KEY in scope or stream.has_server_error:
            _record_app_error(stream, scope.pop(PROXY_ERROR_SCOPE_KEY, None))
        monitor.streams.remove(stream)
        stream.close()
        current_caller.reset(caller_reset_token)
        if credentials is not None:
            current_credentials.reset(credentials_reset_token)
        if sdk_user is not None:
            sdk_user.context_variable.reset(user_reset_token)
    if stream.error is not None or stream.withheld_start_event is not None:
        await stream.terminate_response()


def _record_app_exception(stream: AsgiStream) -> None:
    if stream.error is not None:
        stream.pipeline.record_error(stream.request, stream.error, "ended")
    elif stream.is_sending:  # `send` has raised, because the client has disconnected.
        if stream.result is not None:
            stream.result.is_cancelled = True
    elif not stream.is_complete:
        stream.pipeline.record_failure(stream.request)


def _record_app_error(stream: AsgiStream, proxy_error: GuardError | None) -> None:
    """Record a 5xx response, or the error with which the gateway's proxy has responded."""
    if proxy_error is None:
        stream.pipeline.record_failure(stream.request)
    elif proxy_error.code == INTERNAL_ERROR:
        stream.pipeline.record_failure(stream.request, proxy_error.reason)
    else:
        # The audit log already has an `allowed` line, but the request was never forwarded.
        stream.pipeline.record_error(stream.request, proxy_error, "ended")
        stream.request.outcome = "refused"


@functools.cache
def _import_sdk_user_class() -> Any:
    from authz.guard.middleware.sdk import SdkUser

    return SdkUser
