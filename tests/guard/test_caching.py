"""Tests that the guard returns the same result for a cache hit and a cache miss."""

import json

import pytest

from authz.guard.mcp.errors import GuardError
from authz.guard.mcp.message import parse_untrusted_message
from authz.protocol.access_token import verify_access_token
from authz.protocol.jwt import PublicKeys, parse_jwt
from authz.protocol.revocation_feed import derive_revocation_id
from tests.support.issuer import generate_signing_key
from tests.support.middleware import PROTOCOL_VERSION_KEY


def build_body_with_meta(meta_json):
    return b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"_meta":%s}}' % meta_json.encode()


@pytest.mark.parametrize("padding", ["", "x" * 2000], ids=["cached", "too long to cache"])
def test_parsed_meta_is_independent_of_earlier_messages(padding):
    def build_body(version, extra_members=""):
        return build_body_with_meta(
            f'{{"acme/x":"{padding}","{PROTOCOL_VERSION_KEY}":{json.dumps(version)}{extra_members}}}'
        )

    for version in [*map(str, range(300)), "1", "1", "299"]:
        assert parse_untrusted_message(build_body(version)).meta.version == version
    for _ in range(2):
        for body in (
            build_body("1", f',"{PROTOCOL_VERSION_KEY}":"2"'),
            build_body(1),
            build_body_with_meta("[]"),
        ):
            with pytest.raises(GuardError):
                parse_untrusted_message(body)
        assert not parse_untrusted_message(build_body_with_meta("null")).meta.version


def test_verified_token_has_revocation_id_of_only_own_signing_key(stub_issuer):
    keys = [generate_signing_key(), generate_signing_key()]
    public_keys = PublicKeys({"keys": [key.as_dict(private=False) for key in keys]})
    key_revocation_ids = {derive_revocation_id("key", key.kid) for key in keys}

    for key in keys * 2:
        verified_token = verify_access_token(
            parse_jwt(stub_issuer.issue_token(key=key)),
            stub_issuer.url,
            public_keys,
            stub_issuer.clock(),
        )
        assert verified_token.revocation_ids & key_revocation_ids == {
            derive_revocation_id("key", key.kid)
        }
