"""The ASGI application that serves a `command` behind its guard."""

from authz.gateway.bridge.app import Bridge
from authz.gateway.connections import CredentialInjector
from authz.gateway.settings import UpstreamSettings
from authz.gateway.stdio.pool import ProcessPool
from authz.guard.identity import Caller
from authz.guard.middleware.asgi_scope import AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send


class StdioBackend:
    """Serves each caller from their process. `key` is that of `Bridge`.

    The constructor raises `ConfigurationError` if the command cannot run.
    """

    def __init__(
        self, settings: UpstreamSettings, key: str, injector: CredentialInjector | None
    ) -> None:
        self._pool = ProcessPool(settings)
        self._bridge = Bridge(self._pool.lease_connection, key, settings.resource)
        self._injector = injector

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        if injector := self._injector:
            if not injector.prepare_request(scope):
                await receive()
                return await injector.serve_placeholder(scope, receive, send)
            injector.mask_challenges(scope)
        return await self._bridge(scope, receive, send)

    def has_process(self, caller: Caller) -> bool:
        return self._pool.has_process(caller)

    async def close(self) -> None:
        await self._pool.close()
