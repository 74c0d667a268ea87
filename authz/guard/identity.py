"""The identity of the caller of the current request."""

from contextvars import ContextVar
from typing import Any

import msgspec

from authz.protocol.access_token import flatten_actor_chain


class Caller(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """The identity and permissions in a verified access token.

    `caller()` returns the instance for the current request.

    A subject is unique only within its issuer, so store data under both `issuer` and `subject`.

    Attributes:
        issuer: The URL of the authorization server that issued the token.
        subject: The ID of the user or machine client (the `sub` claim).
        client_id: The ID of the client that the token was issued to.
        username: The user's name, for display. None for a machine client.
        scopes: The scopes that the token grants.
        obtainable_scopes: The additional scopes that step-up authorization could grant.
        groups: The names of the subject's groups.
        claims: All the claims of the token.
    """

    issuer: str
    subject: str
    client_id: str
    username: str | None = None
    scopes: tuple[str, ...] = ()
    obtainable_scopes: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    claims: dict[str, Any] = {}

    @property
    def actors(self) -> list[dict[str, Any]]:
        """The parties that act for the subject after a token exchange, most recent first.

        Each entry has a `sub` key, and the entry of an MCP server also has a `resource` key. The
        list is empty if the token has no `act` claim.
        """
        return flatten_actor_chain(self.claims.get("act"))


def attach_token(caller: Caller, token: str) -> None:
    """Store `token` outside the struct's fields, so that serializing `caller` cannot leak it."""
    vars(caller)["_token"] = token


def get_caller_token(caller: Caller) -> str:
    token: str = vars(caller)["_token"]
    return token


current_caller: ContextVar[Caller] = ContextVar("authz.caller")


def caller() -> Caller:
    """Return the caller of the current request.

    Returns:
        The `Caller` described by the request's verified access token.

    Raises:
        LookupError: The code is not running inside a request that the guard has authorized.
    """
    try:
        return current_caller.get()
    except LookupError:
        raise LookupError(
            "caller() works only inside a request that the guard has authorized. Check that the "
            "app is wrapped in guard.asgi or guard.wsgi, and that `skip` or `only` does not "
            "exempt this path."
        ) from None
