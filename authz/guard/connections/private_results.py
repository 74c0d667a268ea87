"""Keeps a result that was obtained with a user's credential out of shared caches."""

import msgspec

from authz.common.json_containers import decode_object
from authz.common.json_depth import check_json_depth
from authz.guard.response_filter import ResponseFilter


class PrivateResultFilter(ResponseFilter):
    """Sets the result's `cacheScope` to "private", and filters no list."""

    def _rewrite_message(self, message_json: bytes) -> bytes:
        try:
            check_json_depth(message_json)
            response = decode_object(message_json)
            result = decode_object(response.get("result", b"{}"))
        except msgspec.DecodeError:
            return self._build_unreadable_response_error()
        if "cacheScope" not in result:
            return message_json
        return msgspec.json.encode(response | {"result": result | {"cacheScope": "private"}})
