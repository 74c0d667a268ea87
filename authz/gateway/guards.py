"""Creates the guard of a `[[servers]]` or `[[virtual_servers]]` table."""

from typing import TYPE_CHECKING

from authz.common.encoding import hash_sha256
from authz.gateway.keys import GatewayKeySource
from authz.gateway.settings import GatewaySettings, UpstreamSettings, VirtualServerSettings
from authz.guard import Guard, Issuer, Policy
from authz.guard.pipeline.discovery.locations import SERVER_CARD_SUFFIX

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry


class GuardFactory:
    """Holds the dependencies that all of a gateway's guards share."""

    def __init__(
        self,
        issuers: list[Issuer],
        key_source: GatewayKeySource,
        metrics_registry: CollectorRegistry | None,
        tracer_provider: TracerProvider | None,
    ) -> None:
        self._issuers = issuers
        self._key_source = key_source
        self.metrics_registry = metrics_registry
        self._tracer_provider = tracer_provider

    def create_guard(
        self,
        settings: GatewaySettings,
        server: UpstreamSettings | VirtualServerSettings,
        policy: Policy | None = None,
    ) -> tuple[Guard, str]:
        """Return the guard of `server`, and the key that binds the server's IDs to a caller."""
        client_id, client_secret = settings.read_client_credentials(
            server if isinstance(server, UpstreamSettings) else None
        )
        signing_key = self._key_source.load_key(client_secret)
        guard = Guard(
            self._issuers,
            server.resource,
            policy,
            origins=server.origins,
            metadata_url=server.metadata_url,
            max_body=server.max_body,
            require_dpop=server.require_dpop,
            redis=settings.redis,
            client_id=client_id,
            client_secret=client_secret,
            report_activity=server.report_activity,
            metrics_registry=self.metrics_registry,
            tracer_provider=self._tracer_provider,
            # The hash has a valid length even if the key is a short client secret.
            event_id_key=hash_sha256(signing_key),
        )
        return guard, signing_key


def list_card_paths(guard: Guard) -> set[str]:
    """Return the request paths of the server card for the resource of `guard`."""
    paths = {suffix + SERVER_CARD_SUFFIX for suffix in guard.locations.path_suffixes}
    return paths - guard.locations.endpoint_paths
