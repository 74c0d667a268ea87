"""The `Guard` class, which assembles the request pipeline and exposes it to applications."""

# Without this, `inspect.signature` evaluates the names that are imported only for type checking.
from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from wsgiref.types import WSGIApplication

from authz.common.clock import Clock
from authz.errors import ConfigurationError
from authz.guard.activity.reporter import ActivityReporter
from authz.guard.approvals.client import ApprovalClient
from authz.guard.arguments import create_issuers, create_rate_limiter, load_policy, validate_options
from authz.guard.connections.client import ConnectionClient, CredentialQuery, Outcome
from authz.guard.connections.credentials import RequestCredentials, current_credentials
from authz.guard.connections.failures import ConnectionFailure
from authz.guard.identity import caller
from authz.guard.issuer.back_channel import Backchannel, create_backchannel
from authz.guard.issuer.sync import Issuer
from authz.guard.middleware.asgi import AsgiGuardMiddleware
from authz.guard.middleware.asgi_scope import AsgiApp
from authz.guard.middleware.sdk_app import create_sdk_app
from authz.guard.middleware.wsgi import WsgiGuardMiddleware
from authz.guard.pipeline.audit import AuditSink, DecisionLogger
from authz.guard.pipeline.completion import FLUSH_TIMEOUT
from authz.guard.pipeline.connections import ConnectionStep
from authz.guard.pipeline.cors import CorsPolicy
from authz.guard.pipeline.discovery.locations import ResourceLocations
from authz.guard.pipeline.event_ids import EventIdBinder
from authz.guard.pipeline.paths import PathRouter
from authz.guard.pipeline.pipeline import Pipeline
from authz.guard.policy.policy import Policy
from authz.guard.tokens.dpop import DpopVerifier
from authz.guard.tokens.replay_store import FileReplayStore, RedisReplayStore, ReplayStore
from authz.guard.tokens.verifier import TokenVerifier
from authz.protocol.urls import canonicalize_resource_url

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from authz.guard.token_exchange import ExchangedToken, TokenExchangeClient

DEFAULT_MAX_BODY_BYTES = 16 << 20


class Guard:
    """Authenticates and authorizes the requests to one MCP server.

    Pass an MCP server to `create_app`, or wrap an application with `asgi` or `wsgi`. The
    constructor makes no network requests, so the application can start while the authorization
    server is unavailable. See docs/guard.md.

    Args:
        issuer: The authorization server's URL, exactly as in its settings, or an `Issuer`. With a
            sequence, tokens from every issuer are accepted, and clients use the first issuer for
            authorization.
        resource: The MCP server's public URL, which access tokens must have as their audience.
        policy: A `Policy`, or the path of a policy file. With None, any valid token is allowed
            to make any request.
        skip: Paths that need no token, each including the paths below it. "/" matches only the
            root path.
        only: If set, only these paths and the paths below them are guarded. The path of
            `resource` is always guarded.
        origins: The web origins that may send requests, in addition to the origin of `resource`.
            "*" allows any origin. A loopback resource also allows every loopback origin.
        metadata_url: The public URL of the protected resource metadata, for a proxy that forwards
            only one path prefix. The guard serves it with or without that prefix.
        internal_url: The scheme, host and port at which the guard connects to the authorization
            server, if they differ from `issuer`. Requires `issuer` to be a single URL. Signing
            keys are fetched from this URL, so use http only on a trusted network.
        ca_file: A PEM file of CA certificates to trust in addition to the system CAs. With an
            `Issuer` object, set it there instead.
        max_stale: The number of seconds for which tokens are accepted without a response from
            the authorization server. The default is 300. With an `Issuer` object, set it there
            instead.
        max_body: The maximum size of a request body, in bytes.
        redis: The redis:// or rediss:// URL of a single Redis server, through which replicas
            share rate limits and used DPoP proofs. Requires the `redis` extra.
        require_dpop: If true, only DPoP-bound tokens are accepted. If false, the resource's
            setting in authz.toml applies.
        replays: A custom store of used DPoP proofs. The default is Redis if `redis` is set, and
            otherwise a file that the host's processes share.
        client_id: The guard's client ID, which activity reports, approvals, connections and
            token exchange need. The default is AUTHZ_CLIENT_ID.
        client_secret: The secret for `client_id`. The default is AUTHZ_CLIENT_SECRET.
        event_id_key: A random secret of at least 32 characters, the same on every replica, under
            which SSE event IDs are encrypted. The default is the client secret, or else a
            generated key that the host's processes share.
        audit: True writes each decision to standard error, and False disables the audit log. A
            synchronous function is called with each `Decision`.
        report_activity: If true, a guard with client credentials reports each request to the
            activity log of its first issuer.
        metrics_registry: The prometheus_client registry in which to count and time the requests.
        tracer_provider: The OpenTelemetry provider with which to record a span for each call.
        clock: A function that returns the current time in seconds since the Unix epoch. A guard
            with a custom clock and without `redis` counts rate limits in its own memory.

    Attributes:
        resource: The canonical form of the `resource` argument.
        issuers: One `Issuer` for each authorization server.

    Raises:
        ConfigurationError: An argument or the policy is invalid, or a rule has `approval` or
            `connections` and no client credentials are configured.
    """

    def __init__(
        self,
        issuer: str | Issuer | Sequence[str | Issuer],
        resource: str,
        policy: Policy | str | PathLike[str] | None = None,
        *,
        skip: Sequence[str] = (),
        only: Sequence[str] | None = None,
        origins: Sequence[str] = (),
        metadata_url: str | None = None,
        internal_url: str | None = None,
        ca_file: Path | str | None = None,
        max_stale: float | None = None,
        max_body: int = DEFAULT_MAX_BODY_BYTES,
        redis: str | None = None,
        require_dpop: bool = False,
        replays: ReplayStore | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        event_id_key: str | None = None,
        audit: AuditSink | bool = True,
        report_activity: bool = True,
        metrics_registry: CollectorRegistry | None = None,
        tracer_provider: TracerProvider | None = None,
        clock: Clock = time.time,
    ) -> None:
        try:
            self.resource = canonicalize_resource_url(resource)
        except ValueError as error:
            raise ConfigurationError(f"resource {resource!r} {error}.") from None
        self.issuers = create_issuers(issuer, internal_url, ca_file, max_stale, clock)
        validate_options(max_body, redis, audit, event_id_key)
        policy = Policy() if policy is None else load_policy(policy)
        self.issuers[0].resource_configs.setdefault(self.resource, None)
        self.backchannel = create_backchannel(self.issuers[0], client_id, client_secret)
        self._require_policy_credentials(policy)
        self._clock = clock
        if replays is None:
            replays = FileReplayStore(clock) if redis is None else RedisReplayStore(redis)
        event_id_key = event_id_key or (
            self.backchannel.client_secret if self.backchannel else None
        )
        decision_logger = None
        if audit is not False:
            decision_logger = DecisionLogger(self.resource, None if audit is True else audit)
        self.locations = ResourceLocations(self.resource, metadata_url)
        self.pipeline = Pipeline(
            resource=self.resource,
            issuers=self.issuers,
            policy=policy,
            path_router=PathRouter(self.resource, self.locations, skip, only),
            cors_policy=CorsPolicy(self.resource, origins),
            rate_limiter=create_rate_limiter(redis, self.resource, clock),
            token_verifier=TokenVerifier(self.issuers, self.resource, require_dpop),
            dpop_verifier=DpopVerifier(self.resource, replays),
            approval_client=ApprovalClient(self.backchannel) if self.backchannel else None,
            connection_step=(
                ConnectionStep(ConnectionClient(self.backchannel, clock))
                if self.backchannel
                else None
            ),
            decision_logger=decision_logger,
            event_id_binder=EventIdBinder(self.resource, event_id_key),
            max_body=max_body,
            clock=clock,
        )
        self.observers = self.pipeline.observers
        reporter = None
        if self.backchannel and report_activity:
            reporter = ActivityReporter(self.backchannel, self.resource)
            self.observers.append(reporter)
            # The heartbeats of a discarded guard must stop.
            weakref.finalize(self.pipeline, reporter.stop).atexit = False
        if metrics_registry is not None:
            from authz.guard.telemetry.metrics import enable_metrics

            enable_metrics(metrics_registry, self.pipeline, reporter)
        if tracer_provider is not None:
            from authz.guard.telemetry.tracing import enable_tracing

            enable_tracing(tracer_provider, self.pipeline)

    @property
    def policy(self) -> Policy:
        """The current policy.

        Assign a `Policy` or the path of a policy file to replace it at run time. A request in
        progress continues with the policy that it started with.

        Raises:
            ConfigurationError: The assigned policy is invalid, or a rule has `approval` or
                `connections` and no client credentials are configured. The current policy is
                unchanged.
        """
        return self.pipeline.policy

    @policy.setter
    def policy(self, policy: Policy | str | PathLike[str]) -> None:
        policy = load_policy(policy)
        self._require_policy_credentials(policy)
        self.pipeline.policy = policy

    def _require_policy_credentials(self, policy: Policy) -> None:
        for rule in policy.rules:
            if rule.approval or rule.connections:
                key = "approval" if rule.approval else "connections"
                self._require_backchannel(f"Rule {rule.number} of the policy has '{key}'")

    def _require_backchannel(self, cause: str) -> Backchannel:
        """Return the back channel, or raise `ConfigurationError` starting with `cause`."""
        if self.backchannel is None:
            raise ConfigurationError(
                f"{cause}, so the guard needs client credentials. "
                f"Run: authz clients create --name NAME --for-resource {self.resource}\n"
                "Then set AUTHZ_CLIENT_ID and AUTHZ_CLIENT_SECRET to the printed values."
            )
        return self.backchannel

    def create_app(self, server: Any, **options: Any) -> AsgiGuardMiddleware:
        """Return the guarded ASGI application of `server`, at the path of `resource`.

        Args:
            server: An MCP SDK or FastMCP server.
            **options: Arguments for the SDK's `streamable_http_app` or FastMCP's `http_app`, such
                as `stateless_http=True`.

        Raises:
            ConfigurationError: `server` has another type, or `options` sets the path.
        """
        path_router, max_body = self.pipeline.path_router, self.pipeline.max_body
        return self.asgi(create_sdk_app(server, path_router, max_body, options))

    def asgi(self, app: AsgiApp) -> AsgiGuardMiddleware:
        """Wrap an ASGI application that runs on asyncio.

        Args:
            app: The outermost application, so that the guard also receives the requests for
                /.well-known/oauth-protected-resource.

        Returns:
            An ASGI application that passes authorized requests and unguarded paths to `app`.
        """
        return AsgiGuardMiddleware(self.pipeline, app)

    def wsgi(self, app: WSGIApplication) -> WsgiGuardMiddleware:
        """Wrap a WSGI application.

        Args:
            app: The outermost application, such as Flask's `app.wsgi_app`, so that the guard also
                receives the requests for /.well-known/oauth-protected-resource.

        Returns:
            A WSGI application that passes authorized requests and unguarded paths to `app`.
        """
        return WsgiGuardMiddleware(self.pipeline, app)

    async def exchange(self, resource: str, scopes: Sequence[str] = ()) -> ExchangedToken:
        """Exchange the current caller's token for a token to call another MCP server (RFC 8693).

        The result is cached for up to one minute.

        Args:
            resource: The URL of the other MCP server.
            scopes: The scopes to request. If empty, the authorization server selects the scopes.

        Returns:
            An `ExchangedToken`, to pass to an httpx2 client as `auth`. Its attributes include
            `token`, `scopes` and `expires_at`.

        Raises:
            IssuerRefused: The authorization server rejected the exchange.
            ServiceUnavailableError: The authorization server is unavailable.
            ConfigurationError: The guard has no client credentials for the caller's issuer.
            authz.errors.InvalidInputError: `resource` is not a valid resource URL. Like the errors
                above, the class derives from `AuthzError`.
            LookupError: The code is not running inside a guarded request.
        """
        return await self._token_exchange_client.exchange_token_async(caller(), resource, scopes)

    def exchange_sync(self, resource: str, scopes: Sequence[str] = ()) -> ExchangedToken:
        """Exchange the current caller's token in code that may block, such as a Flask view.

        Args:
            resource: The URL of the other MCP server.
            scopes: The scopes to request. If empty, the authorization server selects the scopes.

        Returns:
            An `ExchangedToken`, to pass to an httpx2 client as `auth`.

        Raises:
            AuthzError: `IssuerRefused`, `ServiceUnavailableError` or another subclass, under the
                same conditions as `exchange`.
            LookupError: The code is not running inside a guarded request.
        """
        return self._token_exchange_client.exchange_token(caller(), resource, scopes)

    @cached_property
    def _token_exchange_client(self) -> TokenExchangeClient:
        from authz.guard.token_exchange import TokenExchangeClient  # httpx2 is slow to import.

        if self.backchannel is None:
            raise ConfigurationError(
                "An exchange needs client_id and client_secret (or AUTHZ_CLIENT_ID and "
                "AUTHZ_CLIENT_SECRET). Get them with: "
                f"authz clients create --name NAME --for-resource {self.resource}"
            )
        return TokenExchangeClient(self.backchannel, self._clock)

    async def get_connection_token(self, name: str, *, refresh: bool = False) -> str:
        """Return the current caller's credential at a third party, such as a GitHub access token.

        Call this method for each use, and do not store the result. The guard caches it, and masks
        it in the response. See docs/connections.md.

        Args:
            name: The name of a `[[connections]]` table in authz.toml.
            refresh: True if the provider has rejected the credential that this request obtained.

        Raises:
            ConnectionTokenError: The user has not connected, or the provider or the authorization
                server is unavailable. The message tells the user what to do.
            ConfigurationError: The guard has no client credentials.
            authz.errors.InvalidInputError: `name` is malformed.
            LookupError: The code is not running inside a guarded request.
        """
        client, credentials = self._get_connection_context()
        token = credentials.verified_token
        version = credentials.get_used_version(name) if refresh else None
        outcome: Outcome | None = client.get_cached_credential(token, name, version)
        outcome = outcome or await client.obtain_credential_async(
            CredentialQuery(token, name, version)
        )
        return _use_credential(credentials, name, outcome)

    def get_connection_token_sync(self, name: str, *, refresh: bool = False) -> str:
        """Return the current caller's credential in code that may block, such as a Flask view.

        Args:
            name: The name of a `[[connections]]` table in authz.toml.
            refresh: True if the provider has rejected the credential that this request obtained.

        Raises:
            AuthzError: `ConnectionTokenError` or another subclass, under the same conditions as
                `get_connection_token`.
            LookupError: The code is not running inside a guarded request.
        """
        client, credentials = self._get_connection_context()
        version = credentials.get_used_version(name) if refresh else None
        outcome = client.obtain_credential(
            CredentialQuery(credentials.verified_token, name, version)
        )
        return _use_credential(credentials, name, outcome)

    def require_connection_step(self, cause: str) -> ConnectionStep:
        """Return the pipeline's step, or raise `ConfigurationError` starting with `cause`."""
        self._require_backchannel(cause)
        assert self.pipeline.connection_step is not None
        return self.pipeline.connection_step

    def _get_connection_context(self) -> tuple[ConnectionClient, RequestCredentials]:
        step = self.pipeline.connection_step or self.require_connection_step(
            "A tool has called get_connection_token"
        )
        credentials = current_credentials.get(None)
        if credentials is None:
            raise LookupError(
                "get_connection_token works only inside a request that the guard has authorized."
            )
        return step.client, credentials

    def flush(self, timeout: float = FLUSH_TIMEOUT) -> None:
        """Pass every queued decision to the audit sink, and send the buffered activity.

        Args:
            timeout: The maximum time to wait for the authorization server, in seconds.
        """
        deadline = time.monotonic() + timeout
        if self.pipeline.decision_logger:
            self.pipeline.decision_logger.flush()
        for observer in self.observers:
            observer.flush(deadline - time.monotonic())

    def close(self, timeout: float = FLUSH_TIMEOUT) -> None:
        """Call `flush(timeout)`, close connections, and stop the threads until the next request.

        A process that is about to exit does not need to call this method.
        """
        self.flush(timeout)
        for observer in self.observers:
            observer.stop()
        for issuer in self.issuers:
            issuer.close()
        if self.backchannel:
            self.backchannel.close()


def _use_credential(credentials: RequestCredentials, name: str, outcome: Outcome) -> str:
    if isinstance(outcome, ConnectionFailure):
        raise outcome.build_tool_exception()
    credentials.record_use(name, outcome)
    return outcome.token
