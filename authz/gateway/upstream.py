"""One MCP server behind the gateway: its guard, and the backend that the guard protects."""

import asyncio
import ssl
import time
from pathlib import Path

from authz.gateway.approvals import release_unsent_approvals
from authz.gateway.bridge.http_backend import HttpBridge
from authz.gateway.connections import CredentialInjector
from authz.gateway.guards import GuardFactory, list_card_paths
from authz.gateway.headers import HeaderFilter
from authz.gateway.inventory.monitor import ServerMonitor
from authz.gateway.locks.lock import ToolLock
from authz.gateway.locks.middleware import LockMiddleware
from authz.gateway.messages import MessageTranslator
from authz.gateway.proxy import ReverseProxy
from authz.gateway.server_cards import ServerCardProxy
from authz.gateway.sessions import IdSigner
from authz.gateway.settings import (
    GatewaySettings,
    UpstreamSettings,
)
from authz.gateway.stdio.backend import StdioBackend
from authz.guard import Caller, Policy
from authz.guard.mcp.errors import (
    INVALID_REQUEST,
    HttpResponse,
    build_json_response,
    build_rpc_error,
)
from authz.guard.middleware.asgi_scope import AsgiApp, AsgiScope
from authz.guard.pipeline.discovery.documents import PREFLIGHT_RESPONSE

NOT_FOUND_RESPONSE = build_json_response(
    404,
    build_rpc_error(None, INVALID_REQUEST, "The gateway has no MCP server at this URL."),
    [],
)


class GuardedUpstream:
    """The guard, reverse proxy and routes of one MCP server."""

    def __init__(
        self,
        settings: GatewaySettings,
        upstream_settings: UpstreamSettings,
        policy: Policy | None,
        tls_context: ssl.SSLContext,
        guard_factory: GuardFactory,
    ) -> None:
        self.settings = upstream_settings
        self.guard, signing_key = guard_factory.create_guard(settings, upstream_settings, policy)
        header_filter = HeaderFilter(
            IdSigner(signing_key, self.guard.resource),
            upstream_settings.pass_headers,
            upstream_settings.upstream_token_header,
            upstream_settings.read_secret("upstream_token_env"),
            # With a connection, the credential identifies the user, possibly to a third party.
            sends_identity=upstream_settings.connection is None,
        )
        message_translator = MessageTranslator(signing_key, self.guard.resource)
        injector = None
        if name := upstream_settings.connection:
            step = self.guard.require_connection_step(f"connection is {name!r}")
            injector = CredentialInjector(step, name)
        self.proxy = (
            StdioBackend(upstream_settings, signing_key, injector)
            if upstream_settings.command
            else ReverseProxy(
                upstream_settings, header_filter, message_translator, tls_context, injector
            )
        )
        self.tool_lock = None
        if (lock_path := upstream_settings.tool_lock) is not None:
            self.tool_lock = ToolLock(
                Path(lock_path), self.guard.resource, guard_factory.metrics_registry
            )
        self.monitor = ServerMonitor(
            upstream_settings, self.guard, self.tool_lock, settings.ca_file
        )
        self.app = self.member_app = self.protect_backend(self.proxy)
        # A virtual server's clients cannot hold this server's sessions, so the gateway holds them.
        self._http_bridge = None
        if upstream_settings.upstream:
            self._http_bridge = HttpBridge(
                self.proxy, signing_key, self.guard.resource, upstream_settings.timeout, injector
            )
            self.member_app = self.protect_backend(self._http_bridge)
        # The number of open requests from virtual servers.
        self.member_request_count = 0
        self.card_proxy = ServerCardProxy(
            self.guard.resource,
            upstream_settings.upstream_url,
            tls_context,
            has_tool_lock=bool(lock_path),
        )
        self.card_paths = list_card_paths(self.guard)

    def protect_backend(self, backend: AsgiApp) -> AsgiApp:
        """Return `backend` behind this server's guard and tool lock."""
        if self.tool_lock:
            backend = LockMiddleware(self.tool_lock, backend, self.settings)
        return self.guard.asgi(release_unsent_approvals(backend))

    @property
    def drain_timeout(self) -> float:
        return self.settings.timeout

    def is_process_stopped(self, caller: Caller) -> bool:
        """Return whether a request from `caller` would start a process."""
        return isinstance(self.proxy, StdioBackend) and not self.proxy.has_process(caller)

    def start(self) -> None:
        """Start the background work, on a worker's event loop."""
        for observer in self.guard.observers:
            observer.start()
        self.monitor.start()

    async def close(self, deadline: float) -> None:
        """Release all resources, and send the remaining reports until the monotonic `deadline`."""
        await self.monitor.close()
        if self.tool_lock:
            self.tool_lock.close()
        if self._http_bridge:
            await self._http_bridge.close()
        await self.proxy.close()
        await asyncio.to_thread(self.guard.close, deadline - time.monotonic())

    async def build_card_response(self, scope: AsgiScope) -> HttpResponse:
        if scope["method"] == "OPTIONS":
            return PREFLIGHT_RESPONSE
        if scope["method"] not in ("GET", "HEAD") or self.settings.command:
            return NOT_FOUND_RESPONSE
        if_none_match = dict(scope["headers"]).get(b"if-none-match", b"")
        return await self.card_proxy.build_response(if_none_match)
