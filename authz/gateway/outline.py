"""What the gateway reads from every request body, in one pass that skips the arguments."""

import msgspec
from msgspec import Raw

from authz.guard.mcp.errors import RequestId
from authz.guard.mcp.message import EMPTY_MESSAGE, Message
from authz.guard.mcp.methods import CUSTOM_METHOD, METHODS, MethodSpec


class RequestOutline(msgspec.Struct, omit_defaults=True, gc=False):
    """A message that the guard has accepted, without `params.arguments`."""

    id: RequestId = None
    method: str | None = None
    params: dict[str, Raw] | None = None
    result: Raw = Raw()

    @property
    def spec(self) -> MethodSpec:
        return METHODS.get(self.method or "", CUSTOM_METHOD)

    def build_message(self) -> Message:
        """Return a `Message` that has only the ID and the method."""
        return msgspec.structs.replace(
            EMPTY_MESSAGE, id=self.id, method=self.method, spec=self.spec
        )

    def may_have_signed_values(self) -> bool:
        """Return False if no parser, however lenient, could find a task or a `requestState`."""
        text = _encode_json(self).translate(None, b"_-").lower()
        return not text.isascii() or b"\\" in text or b"task" in text or b"requeststate" in text


_decode_outline = msgspec.json.Decoder(RequestOutline).decode
_encode_json = msgspec.json.Encoder().encode


def parse_outline(body: bytes) -> RequestOutline:
    outline = _decode_outline(body or b"{}")
    if outline.params:
        outline.params.pop("arguments", None)
    return outline
