"""Binds the `requestState` of a multi-round-trip request to its caller with a MAC.

An upstream sees every caller as the gateway, so it would continue a call for any caller that has
the state. The guard's approval state wraps the signed state, and is removed before it is verified.
"""

import msgspec

from authz.common.json_depth import check_json_depth
from authz.gateway.json_paths import transform_json_value
from authz.gateway.sessions import IdSigner
from authz.guard.elicitation import REQUEST_STATE_KEY
from authz.guard.identity import Caller
from authz.guard.mcp.errors import INVALID_PARAMS, PolicyDeniedError

_QUOTED_KEY = b'"%s"' % REQUEST_STATE_KEY.encode()
_decode_state = msgspec.json.Decoder(str | None).decode


class RequestStateTranslator:
    """Verifies and unwraps the `requestState` in requests, and signs the one in results."""

    def __init__(self, key: str, resource: str) -> None:
        self._signer = IdSigner(key, resource, "request state")

    def unwrap_state(self, body: bytes, caller: Caller) -> bytes:
        """Return `body` with the upstream's state. Raise `GuardError` if it is not `caller`'s."""

        def unwrap_value(state_json: bytes) -> bytes:
            try:
                if (signed_state := _decode_state(state_json)) is None:
                    return state_json
                if (state := self._signer.verify_id(signed_state.encode(), caller)) is not None:
                    return msgspec.json.encode(state.decode())
            except msgspec.DecodeError:
                pass
            description = "The requestState was not issued to this caller. Call again without it."
            raise PolicyDeniedError("unknown_request_state", description, code=INVALID_PARAMS)

        return transform_json_value(body, ("params", REQUEST_STATE_KEY), unwrap_value)

    def sign_state(self, message_json: bytes, caller: Caller) -> bytes:
        """Return the upstream's message with the state of its result signed for `caller`."""
        if _QUOTED_KEY not in message_json:
            return message_json
        check_json_depth(message_json)

        def sign_value(state_json: bytes) -> bytes:
            if (state := _decode_state(state_json)) is None:
                return state_json
            return msgspec.json.encode(self._signer.sign_id(state.encode(), caller).decode())

        return transform_json_value(message_json, ("result", REQUEST_STATE_KEY), sign_value)
