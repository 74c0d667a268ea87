"""The gateway's ASGI application, which routes each request to a guarded reverse proxy."""

import asyncio
import threading
import time
from collections import Counter
from pathlib import Path

from authz.errors import ConfigurationError
from authz.gateway.config import GatewayConfig, build_config
from authz.gateway.guards import GuardFactory
from authz.gateway.keys import GatewayKeySource
from authz.gateway.locks.lock import ToolLock
from authz.gateway.locks.polling import poll_locks
from authz.gateway.routes import HEALTH_PATHS
from authz.gateway.server_set import RoutedServer, ServerSet
from authz.gateway.settings import (
    METRICS_TOKEN_ENV_VAR,
    GatewaySettings,
    UpstreamSettings,
    VirtualServerSettings,
)
from authz.gateway.tracing import create_tracer_provider, flush_spans
from authz.gateway.upstream import NOT_FOUND_RESPONSE, GuardedUpstream
from authz.gateway.virtual.server import VirtualServer
from authz.guard import Issuer, Policy
from authz.guard.issuer.sync import SYNC_TIMEOUT
from authz.guard.mcp.errors import (
    HttpResponse,
    build_json_response,
)
from authz.guard.middleware.asgi_scope import AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send, send_response
from authz.guard.middleware.discovery import parse_asgi_target
from authz.guard.pipeline.completion import FLUSH_TIMEOUT
from authz.guard.pipeline.cors import ANY_ORIGIN_HEADERS, build_preflight_response
from authz.guard.pipeline.discovery.probes import is_probe_path
from authz.http.client import create_tls_context

METRICS_PATH = "/metrics"
_DRAIN_POLL_INTERVAL = 0.1
_RESOURCE_REFRESH_DELAYS = 0, 2


class Gateway:
    """Routes requests by host and path. Forked workers inherit the supervisor's instance.

    The constructor raises `ConfigurationError` if `settings` or a file named in `settings` is
    invalid.
    """

    def __init__(
        self,
        settings: GatewaySettings,
        config_directory: Path = Path(),
        metrics_token: str | None = None,
    ) -> None:
        issuer_urls = settings.issuer_urls
        if settings.internal_url is not None and len(issuer_urls) != 1:
            raise ConfigurationError("internal_url can be used only with a single issuer.")
        self._issuers = [
            Issuer(
                url,
                internal_url=settings.internal_url,
                ca_file=settings.ca_file,
                max_stale=settings.max_stale,
            )
            for url in issuer_urls
        ]
        self._tls_context = create_tls_context(settings.ca_file)
        self.key_source = GatewayKeySource(config_directory)
        self._metrics_endpoint = None
        if metrics_token is not None:
            # prometheus_client reads the path of its multiprocess directory at import time.
            from authz.gateway.metrics import MetricsEndpoint

            self._metrics_endpoint = MetricsEndpoint(metrics_token)
        self._tracer_provider = create_tracer_provider()
        self._guard_factory = GuardFactory(
            self._issuers,
            self.key_source,
            self._metrics_endpoint.registry if self._metrics_endpoint else None,
            self._tracer_provider,
        )
        self._server_set = self._build_server_set(build_config(settings), None)
        self._server_set.bind_members()
        # Set when a worker's event loop has started the servers.
        self.is_started = threading.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        # The number of open requests of each started server, including those that are draining.
        self._request_counts: Counter[RoutedServer] = Counter()
        self._drain_tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False

    @property
    def config(self) -> GatewayConfig:
        return self._server_set.config

    @property
    def guarded_upstreams(self) -> list[GuardedUpstream]:
        return self._server_set.upstreams

    def list_tool_locks(self) -> list[ToolLock]:
        return [upstream.tool_lock for upstream in self.guarded_upstreams if upstream.tool_lock]

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._handle_lifespan(receive, send)
        path = scope["path"]
        server = self._server_set.route_table.find_server(path, scope["headers"])
        if server is None:
            response = await self._build_gateway_response(scope)
        elif path in server.card_paths:
            response = await server.build_card_response(scope)
        else:
            self._request_counts[server] += 1
            try:
                return await server.app(scope, receive, send)
            finally:
                self._request_counts[server] -= 1
        return await send_response(send, response, scope["method"])

    def apply_config(self, config: GatewayConfig) -> None:
        """Serve `config`, and drain the servers that it changes or removes.

        The method blocks, so a worker must call it outside its event loop. Raise
        `ConfigurationError`, and keep the current servers, if `config` is invalid.
        """
        server_set = self._build_server_set(config, self._server_set)
        if self._loop:
            asyncio.run_coroutine_threadsafe(self._switch_servers(server_set), self._loop).result()
        else:
            self._server_set = server_set
            server_set.bind_members()
        resources = {server.guard.resource for server in server_set.servers}
        for resource in self._issuers[0].resource_configs.keys() - resources:
            del self._issuers[0].resource_configs[resource]

    def _build_server_set(self, config: GatewayConfig, previous: ServerSet | None) -> ServerSet:
        server_set = ServerSet(
            config, previous, self._create_upstream, self._create_virtual_server, self._issuers[0]
        )
        if self._metrics_endpoint and server_set.route_table.find_server(METRICS_PATH, ()):
            raise ConfigurationError(
                f"{METRICS_TOKEN_ENV_VAR} is set, but a server's resource URL already uses the "
                f"path {METRICS_PATH}. Change that URL, or unset the variable."
            )
        return server_set

    def _create_upstream(
        self, settings: GatewaySettings, upstream_settings: UpstreamSettings, policy: Policy | None
    ) -> GuardedUpstream:
        return GuardedUpstream(
            settings, upstream_settings, policy, self._tls_context, self._guard_factory
        )

    def _create_virtual_server(
        self, settings: GatewaySettings, virtual_settings: VirtualServerSettings
    ) -> VirtualServer:
        return VirtualServer(settings, virtual_settings, self._guard_factory)

    async def _switch_servers(self, server_set: ServerSet) -> None:
        if self._is_stopping:
            return
        previous_servers, self._server_set = self._server_set.servers, server_set
        server_set.bind_members()
        if new_servers := set(server_set.servers) - set(previous_servers):
            for server in new_servers:
                server.start()
            # authz.toml often changes at the same time, and its reload may end after this one.
            for delay in _RESOURCE_REFRESH_DELAYS:
                asyncio.get_running_loop().call_later(delay, self._issuers[0].request_full_refresh)
        for server in set(previous_servers) - set(server_set.servers):
            task = asyncio.create_task(self._drain_server(server))
            self._drain_tasks.add(task)
            task.add_done_callback(self._drain_tasks.discard)

    async def _drain_server(self, server: RoutedServer) -> None:
        """Close `server` when its requests have ended, or after its `timeout`."""
        deadline = time.monotonic() + server.drain_timeout
        while self._request_counts[server] or server.member_request_count:
            if self._is_stopping or time.monotonic() >= deadline:
                break
            await asyncio.sleep(_DRAIN_POLL_INTERVAL)
        await server.close(time.monotonic() + FLUSH_TIMEOUT)
        self._request_counts = +self._request_counts  # The operator drops the zero counts.
        if not self._is_stopping:
            for issuer in self._issuers:  # A guard closes its issuers, but they are shared.
                issuer.request_sync()

    async def _build_gateway_response(self, scope: AsgiScope) -> HttpResponse:
        """Return the response for a path that belongs to no MCP server."""
        path = scope["path"]
        if is_probe_path(path):
            if scope["method"] == "OPTIONS":
                return build_preflight_response(dict(scope["headers"]), ANY_ORIGIN_HEADERS)
            if scope["method"] == "POST":
                # The response to a registration depends on the issuer's metadata.
                await _is_issuer_ready(self._issuers[0])
            return self._server_set.probe_responder.build_response(path, parse_asgi_target(scope))
        if path == METRICS_PATH and self._metrics_endpoint is not None:
            return await self._metrics_endpoint.build_response(scope)
        if path not in HEALTH_PATHS:
            return NOT_FOUND_RESPONSE
        is_ready = path == "/healthz" or all(
            [await _is_issuer_ready(issuer) for issuer in self._issuers]
        )
        document = {"status": "ok" if is_ready else "cannot reach the authorization server"}
        return build_json_response(
            200 if is_ready else 503, document, [(b"cache-control", b"no-store")]
        )

    async def _handle_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        for issuer in self._issuers:
            issuer.request_sync()
        for server in self._server_set.servers:
            server.start()
        self._loop = asyncio.get_running_loop()
        polling_task = asyncio.create_task(poll_locks(self.list_tool_locks))
        self.is_started.set()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        self._is_stopping = True
        polling_task.cancel()
        deadline = time.monotonic() + FLUSH_TIMEOUT
        with flush_spans(self._tracer_provider, deadline):
            closings = (server.close(deadline) for server in self._server_set.servers)
            await asyncio.gather(*closings, *self._drain_tasks)
        for issuer in self._issuers:
            issuer.close()
        await send({"type": "lifespan.shutdown.complete"})


async def _is_issuer_ready(issuer: Issuer) -> bool:
    """Return whether the state of `issuer` is current, after one sync if the state is stale."""
    sync_future = issuer.request_sync()
    if time.time() >= issuer.usable_until:
        await asyncio.wait([asyncio.wrap_future(sync_future)], timeout=SYNC_TIMEOUT)
    return time.time() < issuer.usable_until
