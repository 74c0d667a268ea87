"""The backend of an HTTP server that is a member of a virtual server."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass
from typing import NamedTuple

from authz.gateway.bridge.app import Bridge, is_stateless_revision
from authz.gateway.bridge.http_connection import HttpConnection
from authz.gateway.connections import CredentialInjector
from authz.gateway.subrequests import prepend_event
from authz.guard.identity import caller
from authz.guard.mcp.errors import build_unavailable_error
from authz.guard.middleware.asgi_scope import AsgiApp, AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send

MAX_SESSIONS = 2000
MAX_SESSIONS_PER_USER = 32
IDLE_TIMEOUT = 1800
# For this many seconds after a probe has found a stateless server, no further probe is sent.
PROBE_CACHE_SECONDS = 60


class _SessionKey(NamedTuple):
    user: tuple[str, str]
    client_id: str
    query: bytes


@dataclass(slots=True)
class _PoolEntry:
    connection: HttpConnection
    lease_count: int = 0
    idle_timer: asyncio.TimerHandle | None = None


class _TranslationNotNeeded(Exception):
    """Both the client and the server use the stateless revision."""


class HttpBridge:
    """Serves clients of any revision from the server behind `proxy`, a `ReverseProxy`.

    The gateway holds one upstream session for each user and client. `injector` is that of `proxy`,
    and `key` and `resource` are those of `Bridge`.
    """

    def __init__(
        self,
        proxy: AsgiApp,
        key: str,
        resource: str,
        timeout: float,
        injector: CredentialInjector | None = None,
    ) -> None:
        self._proxy, self._timeout, self._injector = proxy, timeout, injector
        self._bridge = Bridge(self._lease_connection, key, resource)
        # The least recently leased entry is first.
        self._entries: dict[_SessionKey, _PoolEntry] = {}
        self._closing_tasks: set[asyncio.Task[None]] = set()
        self._probe_expiry_time = 0.0

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        if (time.monotonic() < self._probe_expiry_time and _is_stateless_client(scope)) or (
            self._injector and not self._injector.prepare_request(scope)
        ):
            return await self._proxy(scope, receive, send)
        body_event = await receive()
        try:
            return await self._bridge(scope, prepend_event(body_event, receive), send)
        except _TranslationNotNeeded:
            self._probe_expiry_time = time.monotonic() + PROBE_CACHE_SECONDS
        return await self._proxy(scope, prepend_event(body_event, receive), send)

    async def close(self) -> None:
        """End every upstream session. Call this method before closing the proxy."""
        for key in list(self._entries):
            self._remove_entry(key)
        await asyncio.gather(*self._closing_tasks)

    @asynccontextmanager
    async def _lease_connection(self, scope: AsgiScope) -> AsyncIterator[HttpConnection]:
        current_caller = caller()
        user = current_caller.issuer, current_caller.subject
        key = _SessionKey(user, current_caller.client_id, scope["query_string"])
        entry = self._acquire_entry(key)
        connection = entry.connection
        try:
            connection.set_request(scope, current_caller)
            await connection.ensure_connected()
            if connection.is_stateless and _is_stateless_client(scope):
                connection.is_outdated = True  # The next lease probes again.
                raise _TranslationNotNeeded
            yield connection
        finally:
            connection.release_request(scope)
            entry.lease_count -= 1
            if not entry.lease_count and self._entries.get(key) is entry:
                entry.idle_timer = asyncio.get_running_loop().call_later(
                    IDLE_TIMEOUT, self._remove_entry, key, context=Context()
                )

    def _acquire_entry(self, key: _SessionKey) -> _PoolEntry:
        entry = self._entries.get(key)
        if entry and (
            entry.connection.is_closed or (entry.connection.is_outdated and _is_idle(entry))
        ):
            self._remove_entry(key)
        if (entry := self._entries.pop(key, None)) is None:
            user_keys = [other_key for other_key in self._entries if other_key.user == key.user]
            if len(user_keys) >= MAX_SESSIONS_PER_USER:
                self._evict_entry(user_keys)
            elif len(self._entries) >= MAX_SESSIONS:
                self._evict_entry(list(self._entries))
            entry = _PoolEntry(HttpConnection(self._proxy, self._timeout))
        self._entries[key] = entry
        entry.lease_count += 1
        if entry.idle_timer:
            entry.idle_timer.cancel()
        return entry

    def _evict_entry(self, keys: list[_SessionKey]) -> None:
        """Remove the first idle entry in `keys`. Raise `GuardError` if there is none."""
        for key in keys:
            if _is_idle(self._entries[key]):
                return self._remove_entry(key)
        message = f"All {len(keys)} sessions to the MCP server are in use. Try again shortly."
        raise build_unavailable_error("too_many_sessions", message)

    def _remove_entry(self, key: _SessionKey) -> None:
        entry = self._entries.pop(key)
        if entry.idle_timer:
            entry.idle_timer.cancel()
        task = asyncio.create_task(entry.connection.close())
        self._closing_tasks.add(task)
        task.add_done_callback(self._closing_tasks.discard)


def _is_idle(entry: _PoolEntry) -> bool:
    return not (entry.lease_count or entry.connection.suspended_calls)


def _is_stateless_client(scope: AsgiScope) -> bool:
    return is_stateless_revision(dict(scope["headers"]).get(b"mcp-protocol-version", b""))
