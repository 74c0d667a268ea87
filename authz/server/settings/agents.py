"""[[exchanges]], [dpop] and [par]: token exchange, DPoP and pushed authorization requests."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import model_validator

from authz.server.settings.resources import Resource, check_resources_and_scopes
from authz.server.settings.section import ResourceUrl, ScopeName, SettingsSection


class DpopSettings(SettingsSection):
    enabled: bool = True
    # Without server nonces, brief access to a DPoP key is enough to pre-generate proofs for any
    # future time (RFC 9449 §11.2).
    nonces: bool = True


class ParSettings(SettingsSection):
    enabled: bool = True
    required: bool = False

    @model_validator(mode="after")
    def _check_par_enabled_if_required(self) -> Self:
        if self.required and not self.enabled:
            raise ValueError(
                "is required but not enabled, so no user could sign in. Set par.enabled to true "
                "or par.required to false."
            )
        return self


class TokenExchangeRule(SettingsSection):
    """Allows the MCP server `server` to call `may_call` on behalf of its callers (RFC 8693)."""

    server: ResourceUrl
    may_call: ResourceUrl
    # Defaults to every scope that both resources define.
    scopes: tuple[ScopeName, ...] | None = None

    def check_resource_references(self, resources: Mapping[str, Resource]) -> None:
        """Raise `ValueError` unless `server` and `may_call` are distinct entries of `resources`.

        Also raise `ValueError` if either resource lacks a scope in `scopes`, or if `may_call`
        defines scopes and none of them can be exchanged.
        """
        try:
            check_resources_and_scopes(resources, (self.server, self.may_call), ())
        except ValueError as error:
            raise ValueError(f"has an entry in exchanges in which {error}") from None
        server, target = resources[self.server], resources[self.may_call]
        if server is target:
            raise ValueError(
                f"has an entry in exchanges whose server and may_call are both {server.url}. "
                "Remove that entry."
            )
        hint = (
            "A token exchange never adds a scope, so both resources must define the scope. "
            f"The user consents to the scope when connecting to {server.url}, "
            "where another scope can list it in `implies`."
        )
        for resource in server, target:
            for name in self.scopes or ():
                if name not in resource.scopes:
                    raise ValueError(
                        f"names '{name}' in exchanges, which {resource.url} does not define. "
                        + hint
                    )
        if target.scopes and not self.list_exchangeable_scopes(server, target):
            raise ValueError(f"has no scope that exchanges can pass to {target.url}. {hint}")

    def list_exchangeable_scopes(self, server: Resource, target: Resource) -> list[str]:
        """Return the scopes that this rule allows and that both `server` and `target` define."""
        candidate_scopes = (
            target.scopes if self.scopes is None else target.expand_scopes(self.scopes)
        )
        return [name for name in candidate_scopes if name in server.scopes]


def check_exchange_rules(
    exchanges: Sequence[TokenExchangeRule], resources: Mapping[str, Resource]
) -> None:
    """Raise `ValueError` if a rule in `exchanges` is invalid for `resources` or is a duplicate."""
    seen_pairs = set()
    for exchange in exchanges:
        exchange.check_resource_references(resources)
        if (pair := (exchange.server, exchange.may_call)) in seen_pairs:
            raise ValueError(
                f"has two exchanges from {exchange.server} to {exchange.may_call}. Merge the "
                "entries."
            )
        seen_pairs.add(pair)
