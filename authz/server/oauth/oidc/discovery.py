"""The fields that OpenID Connect Discovery adds to the server metadata."""

from typing import Any

from authz.server.keys.ring import KeyRing
from authz.server.keys.signer import JWS_ALGORITHM_NAMES
from authz.server.oauth.oidc.id_tokens import SUPPORTED_CLAIMS
from authz.server.settings import Settings


def build_provider_metadata(settings: Settings, key_ring: KeyRing) -> dict[str, Any]:
    # After keys.algorithm changes, existing keys keep signing until they are rotated.
    key_algorithms = (key["alg"] for key in key_ring.get_snapshot().jwks["keys"])
    algorithms = dict.fromkeys([*key_algorithms, JWS_ALGORITHM_NAMES[settings.keys.algorithm]])
    return {
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": list(algorithms),
        "claims_supported": SUPPORTED_CLAIMS,
        "prompt_values_supported": ["none", "login", "consent", "select_account"],
        # The default value is true. Pushed requests do not depend on this field (RFC 9126 §5).
        "request_uri_parameter_supported": False,
    }
