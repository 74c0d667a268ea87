"""Runs a guarded ASGI application, and connects clients to it without a socket."""

# Without this, `inspect.signature` evaluates the names that are imported only for type checking.
from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import httpx2

from authz.errors import ConfigurationError
from authz.guard.middleware.asgi_scope import AsgiApp
from authz.testing.issuer import DEFAULT_RESOURCE

if TYPE_CHECKING:
    from mcp import Client

# In seconds, for the startup and for the shutdown.
LIFESPAN_TIMEOUT = 30


class InProcessServer:
    """A running application, as `serve_in_process` yields it.

    Attributes:
        url: The URL of the MCP endpoint.
    """

    def __init__(self, app: Any, url: str) -> None:
        self._app, self.url = app, url

    def create_http_client(self, token: str | None = None) -> httpx2.AsyncClient:
        """Return a client of the application, which sends `token` unless it is None."""
        return httpx2.AsyncClient(
            transport=httpx2.ASGITransport(self._app),
            base_url=httpx2.URL(self.url).copy_with(raw_path=b"/"),
            headers={} if token is None else {"Authorization": f"Bearer {token}"},
            trust_env=False,
        )

    @asynccontextmanager
    async def connect(self, token: str | None, **options: Any) -> AsyncIterator[Client]:
        """Yield a connected client of the MCP SDK, which must be installed.

        Args:
            token: The access token, or None to send none.
            **options: Arguments for `mcp.Client`, such as `elicitation_callback`.
        """
        from mcp import Client
        from mcp.client.streamable_http import streamable_http_client

        try:
            async with (
                self.create_http_client(token) as http_client,
                Client(
                    streamable_http_client(self.url, http_client=http_client), **options
                ) as client,
            ):
                yield client
        except ExceptionGroup as group:
            # The SDK's task groups wrap every exception, which `pytest.raises` would not match.
            error: Exception = group
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            raise error from error.__cause__


@asynccontextmanager
async def serve_in_process(
    app: AsgiApp, resource: str = DEFAULT_RESOURCE
) -> AsyncIterator[InProcessServer]:
    """Run the startup of `app`, yield an `InProcessServer`, and then run the shutdown.

    Args:
        app: The result of `guard.create_app` or `guard.asgi`.
        resource: The guard's resource.

    Raises:
        ConfigurationError: The application reports that its startup or shutdown failed.
        TimeoutError: The startup or the shutdown takes longer than LIFESPAN_TIMEOUT.
    """
    state: dict[str, Any] = {}
    requests: asyncio.Queue[Any] = asyncio.Queue()
    responses: asyncio.Queue[Any] = asyncio.Queue()

    async def run_lifespan() -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}
        try:
            await app(scope, requests.get, responses.put)
        finally:
            responses.shutdown()

    async def send_lifespan_event(phase: str) -> None:
        requests.put_nowait({"type": f"lifespan.{phase}"})
        # ASGI lets an application without lifespan support return or raise instead.
        with suppress(asyncio.QueueShutDown):
            response = await asyncio.wait_for(responses.get(), LIFESPAN_TIMEOUT)
            if response["type"].endswith(".failed"):
                raise ConfigurationError(f"The {phase} of app failed: {response.get('message')}")

    async def call_with_state(scope: Any, receive: Any, send: Any) -> None:
        await app(scope | {"state": state.copy()}, receive, send)

    lifespan_task = asyncio.create_task(run_lifespan())
    try:
        await send_lifespan_event("startup")
        try:
            yield InProcessServer(call_with_state, resource)
        finally:
            await send_lifespan_event("shutdown")
    finally:
        lifespan_task.cancel()
        await asyncio.gather(lifespan_task, return_exceptions=True)
