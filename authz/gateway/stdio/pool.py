"""Gives each caller a running instance of one server, within the limit on processes."""

import math
import time
from functools import partial
from typing import NamedTuple

from authz.common.cache import BoundedCache
from authz.gateway.bridge.connection import Connection
from authz.gateway.settings import UpstreamSettings
from authz.gateway.stdio.instance import ServerInstance, stop_instances
from authz.gateway.stdio.launcher import Launcher
from authz.guard.connections.credentials import Credential
from authz.guard.identity import Caller
from authz.guard.mcp.errors import INTERNAL_ERROR, GuardError, build_unavailable_error
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY, AsgiScope
from authz.guard.pipeline.request import RequestContext

MAX_RESTART_DELAY = 30

_MAX_BACKOFF_COUNT = 10_000
_SHARED_OWNER = ("shared",)

# An issuer and a subject, or `_SHARED_OWNER`.
type Owner = tuple[str, ...]


class _Backoff(NamedTuple):
    failure_count: int
    restart_at: float
    message: str


class ProcessPool:
    """The processes of one server. The constructor raises `ConfigurationError` if none can run."""

    def __init__(self, settings: UpstreamSettings) -> None:
        self._settings = settings
        self._launcher = Launcher(settings)
        self._instances: dict[Owner, ServerInstance] = {}
        # This set also contains the instances that were replaced or evicted, until they stop.
        self._running_instances: set[ServerInstance] = set()
        self._backoffs: BoundedCache[Owner, _Backoff] = BoundedCache(_MAX_BACKOFF_COUNT)
        self._known_revision: str | None = None
        self._is_closed = False

    def lease_connection(self, scope: AsgiScope) -> _Lease:
        """Lease the connection of the request's caller. Raise `GuardError` if none is available."""
        request: RequestContext = scope[REQUEST_SCOPE_KEY]
        owner, settings = self._get_owner(request.caller), self._settings
        is_stream = request.method == "GET" or request.message.spec.is_stream
        instance, credential = self._instances.get(owner), None
        if settings.connection is not None:
            credential = _select_credential(request, settings.connection, instance)
        if instance is None or not instance.is_usable:
            instance = self._start_instance(owner, credential, can_evict=not is_stream)
        return _Lease(instance, is_stream)

    def has_process(self, caller: Caller) -> bool:
        instance = self._instances.get(self._get_owner(caller))
        return instance is not None and instance.is_usable

    async def close(self) -> None:
        """Stop every process, and end the calls in flight."""
        self._is_closed = True
        await stop_instances(list(self._running_instances), 0)

    def _get_owner(self, caller: Caller) -> Owner:
        is_isolated = self._settings.isolation == "user"
        return (caller.issuer, caller.subject) if is_isolated else _SHARED_OWNER

    def _start_instance(
        self, owner: Owner, credential: Credential | None, *, can_evict: bool
    ) -> ServerInstance:
        if self._is_closed:
            message = "The MCP server is restarting. The call did not run. Try again."
            raise build_unavailable_error("upstream_failed", message)
        evicted_instance = None
        if previous_instance := self._instances.get(owner):
            self._record_outcome(owner, previous_instance)
        self._check_backoff(owner)
        if previous_instance is None and len(self._instances) >= self._settings.max_processes:
            evicted_instance = self._evict_instance(can_evict)
        instance = self._instances[owner] = ServerInstance(
            self._settings,
            self._launcher,
            self._launcher.homes.get_directory(*owner),
            subject=None if owner is _SHARED_OWNER else owner[-1],
            credential=credential,
            known_revision=self._known_revision,
            evicted_instance=evicted_instance,
            on_stop=partial(self._remove_instance, owner),
        )
        self._running_instances.add(instance)
        return instance

    def _evict_instance(self, can_evict: bool) -> ServerInstance:
        """Remove the best idle instance. Raise `GuardError` if there is none.

        A stream evicts no other stream, because the two clients would reconnect in turn forever.
        """
        candidates = [
            (instance.is_usable, instance.stream_count > 0, instance.last_used_at, owner)
            for owner, instance in self._instances.items()
            if instance.is_idle and (can_evict or not instance.stream_count)
        ]
        if not candidates:
            message = (
                f"All {self._settings.max_processes} processes of the MCP server are in use. The "
                "call did not run. Try again shortly, or ask the operator to raise max_processes."
            )
            raise build_unavailable_error("too_many_processes", message)
        return self._instances.pop(min(candidates)[-1])

    def _check_backoff(self, owner: Owner) -> None:
        backoff = self._backoffs.get(owner)
        if backoff and (delay := math.ceil(backoff.restart_at - time.monotonic())) > 0:
            message = (
                f"The MCP server has failed {backoff.failure_count} times in a row, and can "
                f"restart in {delay} s. This call did not run. Last failure: {backoff.message}"
            )
            raise GuardError("upstream_failed", message, 503, INTERNAL_ERROR, retry_after=delay)

    def _remove_instance(self, owner: Owner, instance: ServerInstance) -> None:
        self._running_instances.discard(instance)
        if self._instances.get(owner) is instance:
            self._record_outcome(owner, instance)
            del self._instances[owner]

    def _record_outcome(self, owner: Owner, instance: ServerInstance) -> None:
        """Update the backoff of `owner` for the unusable `instance`, once."""
        if instance.is_outcome_recorded:
            return
        instance.is_outcome_recorded = True
        # A server that fails to start may have been upgraded to another revision.
        self._known_revision = instance.connection.revision if instance.connection else None
        backoff, now = self._backoffs.get(owner), time.monotonic()
        if (failure := instance.get_failure()) is None:
            self._backoffs.discard(owner)
            return
        was_stable = instance.connection and now - instance.started_at > MAX_RESTART_DELAY
        count = backoff.failure_count + 1 if backoff and not was_stable else 1
        delay = min(2 ** min(count - 2, 10), MAX_RESTART_DELAY) if count > 1 else 0
        self._backoffs.put(owner, _Backoff(count, now + delay, failure.message))


class _Lease:
    """Keeps `instance` running while a request uses its connection."""

    __slots__ = ("_instance", "_is_stream")

    def __init__(self, instance: ServerInstance, is_stream: bool) -> None:
        self._instance, self._is_stream = instance, is_stream

    async def __aenter__(self) -> Connection:
        instance = self._instance
        instance.acquire_lease(is_stream=self._is_stream)
        try:
            return instance.connection or await instance.wait_for_connection()
        except BaseException:
            instance.release_lease(is_stream=self._is_stream, is_complete=False)
            raise

    async def __aexit__(self, error_type: object, *_: object) -> None:
        self._instance.release_lease(is_stream=self._is_stream, is_complete=error_type is None)


def _select_credential(
    request: RequestContext, name: str, instance: ServerInstance | None
) -> Credential:
    """Return the credential for the request's process, and retire `instance` if it has another."""
    assert request.credentials is not None
    assert request.credentials.by_name is not None
    credential = request.credentials.by_name[name]
    if instance is None or instance.credential is None or not instance.is_usable:
        return credential
    if credential.token == instance.credential.token:
        instance.credential = credential
    elif credential.requested_at > instance.credential.requested_at:
        instance.stop_when_idle()
    else:
        # Another access token of the user has obtained a newer credential than the cached one.
        request.credentials.record_use(name, instance.credential)
        return instance.credential
    return credential
