"""Releases the approval of a call whose body was never sent to the upstream."""

from collections.abc import Awaitable, Callable

from authz.guard.approvals.client import RELEASE_SCOPE_KEY
from authz.guard.mcp.errors import build_unavailable_error
from authz.guard.middleware.asgi_scope import AsgiApp, AsgiScope
from authz.guard.middleware.asgi_stream import AsgiEvent, Receive, Send

APPROVED_CALL_SCOPE_KEY = "authz.approved_call"
APPROVAL_SCOPE_KEYS = RELEASE_SCOPE_KEY, APPROVED_CALL_SCOPE_KEY


class _ApprovedCall:
    """Either sends the call's body or releases its approval, and never does both."""

    def __init__(self, release_approval: Callable[[], Awaitable[None]]) -> None:
        self._release_approval = release_approval
        self._is_sent = self._is_released = False

    def check_unreleased(self) -> None:
        if self._is_released:
            raise build_unavailable_error("upstream_failed", "The call did not run. Try again.")

    def mark_sent(self) -> None:
        self.check_unreleased()
        self._is_sent = True

    async def release_if_unsent(self) -> None:
        if not (self._is_sent or self._is_released):
            self._is_released = True
            await self._release_approval()


def release_unsent_approvals(proxy: AsgiApp) -> AsgiApp:
    """Wrap `proxy`, which must call `mark_call_sent` just before it sends a request."""

    async def forward_approved_call(scope: AsgiScope, receive: Receive, send: Send) -> None:
        call = scope[APPROVED_CALL_SCOPE_KEY] = _ApprovedCall(scope[RELEASE_SCOPE_KEY])

        async def release_and_send(event: AsgiEvent) -> None:
            # The release precedes the response, because the client may retry immediately.
            await call.release_if_unsent()
            await send(event)

        try:
            await proxy(scope, receive, release_and_send)
        finally:
            await call.release_if_unsent()

    def forward_request(scope: AsgiScope, receive: Receive, send: Send) -> Awaitable[None]:
        app = forward_approved_call if RELEASE_SCOPE_KEY in scope else proxy
        return app(scope, receive, send)

    return forward_request


def check_call_sendable(scope: AsgiScope) -> None:
    """Raise `GuardError` if the call's approval was released, because it must then not run.

    After this check, `mark_call_sent` can follow a synchronous write that either fails or succeeds.
    """
    if approved_call := scope.get(APPROVED_CALL_SCOPE_KEY):
        approved_call.check_unreleased()


def mark_call_sent(scope: AsgiScope) -> None:
    """Keep the call's approval consumed. Raise `GuardError` if it was already released."""
    if approved_call := scope.get(APPROVED_CALL_SCOPE_KEY):
        approved_call.mark_sent()
