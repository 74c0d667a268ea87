import json
import time
from urllib.parse import quote, unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.common.encoding import encode_base64url
from authz.protocol.dpop import InvalidDpopProofError, normalize_htu, verify_dpop_proof
from tests.support.dpop import DpopKey

URL = "https://notes.example/mcp"
MALFORMED_VALUES = [
    None,
    True,
    -1,
    1e308,
    10**30,
    "",
    "\ud800",
    "\0",
    "http://[",
    [],
    [[]],
    {},
    {"a": {}},
]


def encode_segment(segment, overrides):
    return encode_base64url(json.dumps(segment | overrides).encode())


@pytest.mark.parametrize("algorithm", ["ES256", "RS256", "Ed25519"])
def test_malformed_proof_value_raises_only_invalid_proof_error(algorithm):
    dpop_key, now = DpopKey(algorithm), time.time()
    header = {"typ": "dpop+jwt", "alg": algorithm, "jwk": dpop_key.jwk}
    claims = {"jti": "1", "htm": "POST", "htu": URL, "iat": now}
    signature = dpop_key.sign_proof(URL).rpartition(".")[2]
    jwk_member_names = (*dpop_key.jwk, "kid", "alg", "use", "key_ops", "x5c", "p")

    for value in MALFORMED_VALUES:
        cases = [({name: value}, {}) for name in (*header, "kid")]
        cases += [({"jwk": dpop_key.jwk | {name: value}}, {}) for name in jwk_member_names]
        cases += [({}, {name: value}) for name in (*claims, "nonce", "ath")]
        for header_overrides, claim_overrides in cases:
            header_segment = encode_segment(header, header_overrides)
            claims_segment = encode_segment(claims, claim_overrides)
            proof = f"{header_segment}.{claims_segment}.{signature}"
            with pytest.raises(InvalidDpopProofError):
                verify_dpop_proof(proof, "POST", [URL], now)


def test_same_jti_from_different_keys_has_different_replay_ids():
    proofs = [DpopKey().sign_proof(URL, jti="same") for _ in range(2)]

    replay_ids = {
        verify_dpop_proof(proof, "POST", [URL], time.time()).replay_id for proof in proofs
    }

    assert len(replay_ids) == 2


@given(st.binary(max_size=8))
def test_htu_normalization_unifies_percent_encoding_and_keeps_encoded_slash(segment):
    escaped_segment = "".join(f"%{byte:02x}" for byte in segment)

    normalized_url = normalize_htu(
        f"HTTPS://Notes.Example:443/mcp/{escaped_segment}?query#fragment"
    )

    assert normalized_url == normalize_htu(normalized_url) == f"{URL}/{quote(segment, safe='')}"
    assert unquote_to_bytes(normalized_url.rpartition("/")[2]) == segment
