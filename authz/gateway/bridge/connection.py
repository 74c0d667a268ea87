"""Multiplexes the calls of many clients over one connection to an MCP server."""

import itertools
import secrets
from abc import ABC, abstractmethod
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec import Raw

from authz.gateway.bridge.attribution import CallAttributor, can_receive
from authz.gateway.bridge.calls import MAX_QUEUED_MESSAGES, Call, SuspendedCall
from authz.gateway.bridge.messages import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    SUBSCRIPTION_ID_KEY,
    VERSION_KEY,
    Envelope,
    JsonObject,
    encode_message,
    read_member,
    read_object,
)
from authz.gateway.bridge.subscriptions import SubscriptionTable, build_overflow_error
from authz.gateway.errors import build_timeout_error, build_upstream_error
from authz.gateway.list_limits import MAX_LIST_PAGES, ListDecoder
from authz.guard.mcp.errors import (
    INTERNAL_ERROR,
    METHOD_NOT_FOUND,
    GuardError,
    build_unavailable_error,
)
from authz.guard.mcp.headers import STATELESS_REVISION
from authz.guard.mcp.methods import CUSTOM_METHOD, LIST_METHODS, METHODS

HANDSHAKE_METHODS = "server/discover", "initialize"
MAX_CALLS = 16_384
MAX_CALLS_PER_USER = 2048
GATEWAY_INFO = {"name": "authz gateway", "version": version("authz-mcp")}

_EXTENSIONS = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}
# Roots are omitted: they are paths on one client's machine, and would apply to the whole process.
_INPUT_CAPABILITIES: JsonObject = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
_ANY_REQUEST = Envelope(id=0, method="elicitation/create")


class Connection(ABC):
    """A connection to one MCP server. A subclass transmits the messages.

    `is_shared` means that several users use the connection. `timeout` is in seconds. The methods
    raise `GuardError` if the server fails.
    """

    def __init__(self, *, is_shared: bool, timeout: float) -> None:
        self.is_shared, self.timeout = is_shared, timeout
        self.client_capabilities = {"extensions": _EXTENSIONS} | (
            {} if is_shared else _INPUT_CAPABILITIES
        )
        # The handshake sets these four attributes.
        self.revision = ""
        self.server_info: JsonObject = {}
        self.capabilities: JsonObject = {}
        self.instructions: str | None = None
        # The reason for which the connection is unusable, or None while it is open.
        self.error: GuardError | None = None
        self.has_invalid_output = False
        self.subscriptions = SubscriptionTable()
        self.calls: dict[int, Call] = {}
        # The calls that await a client's input, by `requestState`.
        self.suspended_calls: dict[str, SuspendedCall] = {}
        self._attributor = CallAttributor()
        # The random start keeps an ID in a server's data from matching a call by accident.
        self._request_ids = itertools.count(10**8 + secrets.randbelow(10**8))

    @property
    def is_stateless(self) -> bool:
        return self.revision >= STATELESS_REVISION

    @property
    def is_closed(self) -> bool:
        return self.error is not None

    @abstractmethod
    def send_message(self, message: bytes) -> None:
        """Send a notification or a response without waiting. Ignore a failure."""

    @abstractmethod
    def _transmit_request(self, call: Call, message: bytes) -> None:
        """Send the request `message` of `call` without waiting."""

    def _cancel_request(self, call: Call) -> None:
        params = {"requestId": call.id}
        self.send_message(encode_message(method="notifications/cancelled", params=params))

    async def close(self) -> None:
        """Fail the calls in flight, and release the connection's resources."""
        self.set_error(build_upstream_error("The MCP server was stopped. The call may have run."))

    def set_error(self, error: GuardError) -> None:
        """Make the connection unusable, and end every call and subscription with `error`."""
        self.error = self.error or error
        for call in list(self.calls.values()):
            self.fail_call(call, self.error)
        self.subscriptions.end_listeners(self.error)

    def start_call(self, call: Call, params: JsonObject, meta: JsonObject) -> None:
        """Send `call` with `meta` as its `_meta`. The caller must call `end_call` afterwards."""
        if self.error is not None:
            raise build_upstream_error("The MCP server is unavailable. The call did not run.")
        if len(self.calls) >= MAX_CALLS_PER_USER:
            self._check_call_limits(call)
        call.id = next(self._request_ids)
        if "progressToken" in meta:
            meta = meta | {"progressToken": call.id}
        if meta:
            params = params | {"_meta": meta}
        self._transmit_request(call, encode_message(id=call.id, method=call.method, params=params))
        self.calls[call.id] = call

    def end_call(self, call: Call) -> None:
        """Cancel `call` if it is still in flight, and reject its unanswered server requests."""
        call.reservation.close()
        if call.server_request_ids:
            self._release_server_requests(call)
        if self.calls.pop(call.id, None) and call.method not in HANDSHAKE_METHODS:
            self._cancel_request(call)
            if not self.is_shared:
                self._attributor.record_cancellation(call)

    def fail_call(self, call: Call, error: Exception) -> None:
        if self.calls.pop(call.id, None):
            call.queue.set_error(error)

    def reject_request(self, request_id: int | str, text: str, code: int = INTERNAL_ERROR) -> None:
        self.send_message(encode_message(id=request_id, error={"code": code, "message": text}))

    def forward_response(self, request_id: int | str | None, response: Envelope) -> None:
        """Send the client's `response` if the server request `request_id` still awaits one."""
        for call in self.calls.values():
            if request_id in call.server_request_ids:
                call.server_request_ids.remove(request_id)
                members = {"result": response.result, "error": response.error}
                self.send_message(encode_message(id=request_id, **members))
                return

    def build_timeout_error(self) -> GuardError:
        message = f"The MCP server did not respond within {self.timeout:g} s."
        if self.has_invalid_output:
            message += " It has written output that is not JSON-RPC."
        return build_timeout_error(f"{message} The call may have run.")

    def build_meta(self) -> JsonObject:
        """Return the `_meta` of a stateless request that the gateway makes for itself."""
        return {
            VERSION_KEY: STATELESS_REVISION,
            CAPABILITIES_KEY: self.client_capabilities,
            CLIENT_INFO_KEY: GATEWAY_INFO,
        }

    async def send_request(self, method: str, params: JsonObject) -> dict[str, Raw]:
        """Make a request for the gateway itself, and return the undecoded members of its result."""
        call = Call(method)
        self.start_call(call, params, self.build_meta() if self.is_stateless else {})
        try:
            response = await call.queue.get_message(self.timeout)
        finally:
            self.end_call(call)
        if response is None:
            raise self.build_timeout_error()
        if response.result is None:
            raise build_rejection_error(method, response)
        return response.result

    async def list_items(self, key: str) -> list[dict[str, Any]]:
        """Return all pages of the list `key`: tools, prompts, resources or resourceTemplates."""
        if key.replace("Template", "") not in self.capabilities:
            return []
        method, decoder = LIST_METHODS[key], ListDecoder()
        params: JsonObject = {}
        items: list[dict[str, Any]] = []
        for _ in range(MAX_LIST_PAGES):
            result = await self.send_request(method, params)
            try:
                page = decoder.decode_page(result.get(key, b"null"))
                items += (msgspec.json.decode(item, type=dict[str, Any]) for item in page)
            except msgspec.DecodeError as error:
                raise build_upstream_error(
                    f"The MCP server's {key} are invalid: {error}."
                ) from None
            if (cursor := read_member(result, "nextCursor", str)) is None:
                return items
            params = {"cursor": cursor}
        raise build_upstream_error(f"The MCP server's {key} exceed {MAX_LIST_PAGES} pages.")

    def route_message(self, message: Envelope, byte_count: int, origin: Call | None = None) -> None:
        """Deliver the server's `message` to its call or subscribers, or drop it.

        `origin` is the call on whose response stream `message` arrived, if the transport knows it.
        """
        if not message.method:
            if call := self.calls.pop(message.id, None):  # type: ignore[arg-type]
                call.deliver_message(message, byte_count)
        elif message.id is not None:
            self._route_request(message.id, message, byte_count, origin)
        elif call := self._find_notified_call(message, origin):
            is_queued = call.deliver_message(message, byte_count)
            # Progress and log messages may be lost, but a subscriber must learn of a gap.
            if not is_queued and METHODS.get(call.method, CUSTOM_METHOD).is_stream:
                call.queue.set_error(build_overflow_error())
        elif not self.is_stateless:
            self.subscriptions.publish_notification(message)

    def _check_call_limits(self, call: Call) -> None:
        user_call_count = sum(other.user == call.user for other in self.calls.values())
        if user_call_count >= MAX_CALLS_PER_USER or len(self.calls) >= MAX_CALLS:
            message = (
                f"The calls in flight to an MCP server are limited to {MAX_CALLS_PER_USER} per "
                f"user and {MAX_CALLS} in total. Try again shortly."
            )
            raise build_unavailable_error("too_many_calls", message)

    def _release_server_requests(self, call: Call) -> None:
        request_ids, call.server_request_ids = call.server_request_ids, set()
        # A request that outlasts a completed call belongs to a concurrent call of the same client.
        other_call = None if call.id in self.calls else self._find_owned_call(_ANY_REQUEST, None)
        if other_call and other_call.owner == call.owner:
            other_call.server_request_ids |= request_ids
            return
        for request_id in request_ids:
            self.reject_request(request_id, "The client's call has ended.")

    def _find_notified_call(self, message: Envelope, origin: Call | None) -> Call | None:
        if message.method == "notifications/message":
            return self._find_owned_call(message, origin)
        if message.method == "notifications/progress":
            call = self.calls.get(read_member(message.params, "progressToken", int) or 0)
            return call if call and call.owner is not None else None
        if not self.is_stateless:
            return None
        if message.method == "notifications/cancelled":
            call = self.calls.get(read_member(message.params, "requestId", int) or 0)
            if call:
                self.fail_call(call, build_upstream_error("The MCP server ended the request."))
            return None
        meta = read_object(message.params, "_meta")
        call = self.calls.get(read_member(meta, SUBSCRIPTION_ID_KEY, int) or 0)
        return call if call and METHODS.get(call.method, CUSTOM_METHOD).is_stream else None

    def _route_request(
        self, request_id: int | str, message: Envelope, byte_count: int, origin: Call | None
    ) -> None:
        if message.method == "ping":
            return self.send_message(encode_message(id=request_id, result={}))
        if message.method not in ("elicitation/create", "sampling/createMessage"):
            text = "The gateway forwards only elicitation and sampling requests."
            return self.reject_request(request_id, text, METHOD_NOT_FOUND)
        call = self._find_owned_call(message, origin)
        if (
            call is None
            or len(call.server_request_ids) >= MAX_QUEUED_MESSAGES
            or not call.deliver_message(message, byte_count)
        ):
            text = f"The gateway cannot attribute {message.method} to the call of one client."
            return self.reject_request(request_id, text)
        return call.server_request_ids.add(request_id)

    def _find_owned_call(self, message: Envelope, origin: Call | None) -> Call | None:
        """Return the call that receives a message without a request ID, or None if it is unsafe."""
        # Even with one call in flight, the message can result from another user's earlier call.
        if self.is_shared:
            return None
        if origin:
            return origin if can_receive(origin, message) else None
        return self._attributor.find_call(message, self.calls.values())


def build_rejection_error(method: str, response: Envelope) -> GuardError:
    """Return the error for a `response` that rejects the gateway's own request for `method`."""
    text = read_member(response.error, "message", str) or ""
    return build_upstream_error(f"The MCP server rejected {method}: {text[:200]!r}")
