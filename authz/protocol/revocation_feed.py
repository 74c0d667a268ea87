"""The wire format of the revocation feed, and the derivation of revocation IDs.

An access token has one revocation ID each for its `jti`, grant and signing key, plus the IDs that
its user and client had when it was issued. The token is revoked when any of them is published.
Revoking a user or client also assigns a new ID, so later tokens stay valid regardless of clock
skew.

A token also has a client-subject revocation ID, which is constant for a client and subject pair.
Publishing that ID revokes all tokens of the pair with one feed entry, and no token is issued to the
pair while the ID is published.

    GET <revocation_feed_endpoint>?nonce=<random>&since=<cursor>

returns a `RevocationFeed` as a JWT of type `FEED_TYPE`. If the cursor is missing or unknown, the
feed starts from the first entry. Entries are never retracted: a reader stores each until it
expires.
"""

import secrets
from typing import Literal

import msgspec

from authz.common.encoding import hash_sha256

FEED_METADATA_KEY = "revocation_feed_endpoint"
FEED_TYPE = "authz-revocations+jwt"
# The feed is unauthenticated, so the page size limits the server load of each request.
FEED_PAGE_SIZE = 1000
MAX_FEED_BYTES = 1 << 20
CLIENT_SUBJECT_PREFIX = "holder"


class RevocationFeed(msgspec.Struct, frozen=True):
    """One page of the feed."""

    iss: str
    # The request's nonce and cursor. Signing them proves that the response is fresh and complete.
    nonce: str
    since: str
    cursor: str
    more: bool
    # Maps each revocation ID to the timestamp by which every token with that ID has expired.
    revoked: dict[str, int]
    # The published key IDs, from which a reader detects that it must fetch the JWKS again.
    kids: list[str]
    # The DPoP nonce that guards issue, followed by the other nonces that they accept. The feed
    # distributes the nonces so that all replicas of a guard accept the same values.
    proof_nonces: tuple[str, ...] = ()


def derive_revocation_id(kind: Literal["token", "grant", "key"], name: str) -> str:
    return hash_sha256(f"{kind}:{name}")[:20]


def derive_client_subject_revocation_id(client_id: str, subject: str) -> str:
    return CLIENT_SUBJECT_PREFIX + hash_sha256(f"{client_id} {subject}")[:20]


def generate_revocation_id() -> str:
    return secrets.token_urlsafe(15)
