"""[server], [metrics] and [audit]: the HTTP listener, metrics access and audit log retention."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from authz.server.settings.section import (
    CaseInsensitive,
    FilePath,
    NonNegativeInt,
    Seconds,
    SettingsSection,
)


def _normalize_proxy_network(value: str) -> str:
    try:
        network = ipaddress.ip_network(value, strict=False)
    except ValueError:
        raise ValueError("must be an IP address or a network, such as 10.0.0.0/8") from None
    if network.prefixlen == 0:
        raise ValueError(
            "matches every IP address, so any caller could spoof its address. List only the "
            "addresses of your proxies"
        )
    return str(network)


def _check_token_length(token: SecretStr) -> SecretStr:
    if len(token.get_secret_value()) < 16:
        raise ValueError("must have at least 16 characters")
    return token


class ServerSettings(SettingsSection):
    host: str | None = None
    port: Annotated[NonNegativeInt, Field(ge=1, le=65535)] | None = None
    workers: Annotated[NonNegativeInt, Field(ge=1, le=256)] = 1
    threads: Annotated[NonNegativeInt, Field(ge=2, le=1024)] = 64
    log_level: Annotated[Literal["debug", "info", "warning", "error"], CaseInsensitive] = "info"
    trusted_proxies: tuple[Annotated[str, AfterValidator(_normalize_proxy_network)], ...] = ()
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    shutdown_timeout: Annotated[Seconds, Field(ge=1, le=1800)] = 15

    @model_validator(mode="after")
    def _check_tls_files(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError(
                "has only one of tls_cert and tls_key. Set both tls_cert and tls_key, or neither."
            )
        return self


class MetricsSettings(SettingsSection):
    # The bearer token for /metrics. If it is not set, the endpoint is disabled.
    token: Annotated[SecretStr, AfterValidator(_check_token_length)] | None = None


class AuditSettings(SettingsSection):
    # A value of 0 retains audit log entries indefinitely.
    retention_days: Annotated[NonNegativeInt, Field(le=36500)] = 400
