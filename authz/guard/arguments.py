"""Validates the arguments of `Guard`, and converts them to the objects that they describe."""

import time
from collections.abc import Sequence
from inspect import iscoroutinefunction
from os import PathLike
from pathlib import Path

from authz.common.clock import Clock
from authz.common.encoding import MIN_KEY_LENGTH
from authz.errors import ConfigurationError
from authz.guard.issuer.sync import DEFAULT_MAX_STALE_SECONDS, Issuer
from authz.guard.pipeline.audit import AuditSink
from authz.guard.policy.policy import Policy
from authz.guard.policy.rate_limits import InMemoryRateLimiter, RateLimiter, RedisRateLimiter
from authz.guard.policy.sqlite_rate_limiter import SqliteRateLimiter


def validate_options(
    max_body: int, redis: str | None, audit: AuditSink | bool, event_id_key: str | None
) -> None:
    """Raise `ConfigurationError` if one of these arguments of `Guard` is invalid."""
    if max_body < 1:
        raise ConfigurationError(f"max_body must be a positive number of bytes, not {max_body}.")
    if redis is not None and not redis.startswith(("redis://", "rediss://")):
        raise ConfigurationError(
            "redis must be a URL such as redis://host:6379/0, or rediss:// for TLS. For "
            "Sentinel or a cluster, use the URL of a proxy in front of it."
        )
    if not isinstance(audit, bool) and (not callable(audit) or iscoroutinefunction(audit)):
        raise ConfigurationError(
            "audit must be True, False or a synchronous function that takes a Decision."
        )
    if event_id_key is not None and len(event_id_key) < MIN_KEY_LENGTH:
        raise ConfigurationError(
            f"event_id_key must have at least {MIN_KEY_LENGTH} random characters. "
            "Set it to the output of: openssl rand -base64 32"
        )


def create_issuers(
    issuer: str | Issuer | Sequence[str | Issuer],
    internal_url: str | None,
    ca_file: Path | str | None,
    max_stale: float | None,
    clock: Clock,
) -> list[Issuer]:
    arguments = [issuer] if isinstance(issuer, str | Issuer) else list(issuer)
    has_issuer_object = any(isinstance(argument, Issuer) for argument in arguments)
    if internal_url is not None and (len(arguments) != 1 or has_issuer_object):
        raise ConfigurationError(
            "internal_url requires issuer to be a single URL. "
            "Set it for each issuer instead: Issuer(url, internal_url=...)."
        )
    for name, value in ("ca_file", ca_file), ("max_stale", max_stale):
        if value is not None and has_issuer_object:
            raise ConfigurationError(
                f"{name} is {value}, but does not apply to an Issuer object. "
                f"Set it for each issuer instead: Issuer(url, {name}=...)."
            )
    if max_stale is None:
        max_stale = DEFAULT_MAX_STALE_SECONDS
    issuers = [
        argument
        if isinstance(argument, Issuer)
        else Issuer(
            argument, internal_url=internal_url, ca_file=ca_file, max_stale=max_stale, clock=clock
        )
        for argument in arguments
    ]
    if not issuers or len({trusted_issuer.url for trusted_issuer in issuers}) != len(issuers):
        raise ConfigurationError(
            "issuer must name at least one authorization server, and each only once."
        )
    return issuers


def create_rate_limiter(redis: str | None, resource: str, clock: Clock) -> RateLimiter:
    if redis is not None:
        return RedisRateLimiter(redis, resource)
    # A custom clock's timestamps would expire or prolong the counts of other processes.
    return SqliteRateLimiter(resource, clock) if clock is time.time else InMemoryRateLimiter(clock)


def load_policy(policy: Policy | str | PathLike[str]) -> Policy:
    return policy if isinstance(policy, Policy) else Policy.load(policy)
