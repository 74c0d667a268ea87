"""The sessions of clients of the 2025 revisions, which are independent of any server connection.

A session ID contains the client's capabilities and a MAC, so it stays valid across restarts.
"""

import base64
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from authz.gateway.bridge.messages import (
    LOG_LEVELS,
    SESSION_REVISIONS,
    TASKS_EXTENSION,
    Envelope,
    JsonObject,
    encode_json,
    read_member,
)
from authz.gateway.bridge.subscriptions import Listener
from authz.gateway.errors import (
    build_unknown_session_error,
)
from authz.gateway.sessions import SESSION_HEADER, IdSigner
from authz.guard.identity import Caller
from authz.guard.mcp.errors import (
    INVALID_PARAMS,
    GuardError,
    HttpResponse,
    RequestId,
    build_json_response,
)
from authz.guard.middleware.asgi_scope import AsgiScope

# A virtual server passes its `ClientSession` to the `Bridge` of a member under this scope key.
SESSION_SCOPE_KEY = "authz.client_session"
MAX_RETAINED_SESSIONS_PER_USER = 32
MAX_RETAINED_USERS = 10_000

_MAX_CAPABILITIES_BYTES = 1024
_INPUT_CAPABILITY_NAMES = "elicitation", "sampling", "roots"


@dataclass(eq=False)
class ClientSession:
    """The state of one session. Only `capabilities` is restored after a restart."""

    capabilities: JsonObject
    log_level: str | None = None
    is_closed: bool = False
    # The function that cancels each request in flight, by the client's request ID.
    cancel_callbacks: dict[RequestId, Callable[[], object]] = field(default_factory=dict)
    # The function that receives the client's response to each server request, by request ID.
    response_callbacks: dict[RequestId, Callable[[Envelope], object]] = field(default_factory=dict)
    # The subscribed URIs, and the listener of the open GET stream, by the server's resource URL.
    uris: dict[str, set[str]] = field(default_factory=dict)
    listeners: dict[str, Listener] = field(default_factory=dict)

    def close(self) -> None:
        """Cancel the requests in flight, and end the subscriptions."""
        self.is_closed = True
        self.uris.clear()
        for cancel_request in list(self.cancel_callbacks.values()):
            cancel_request()
        for listener in self.listeners.values():
            listener.queue.set_error(GuardError("session_ended", "The session has ended."))


class SessionManager:
    """Issues the sessions of `resource`, and responds to the messages that need no server."""

    def __init__(self, key: str, resource: str) -> None:
        self._signer = IdSigner(key, resource, "client session")
        self._sessions: WeakValueDictionary[object, ClientSession] = WeakValueDictionary()
        # These references keep a log level and subscriptions between requests.
        self._retained_sessions: dict[tuple[str, str], deque[ClientSession]] = {}

    def build_initialize_response(
        self, request: Envelope, caller: Caller, description: JsonObject
    ) -> HttpResponse:
        """Start a session. `description` has `capabilities`, `serverInfo` and any instructions."""
        revision = read_member(request.params, "protocolVersion", str)
        if revision not in SESSION_REVISIONS:
            revision = SESSION_REVISIONS[0]
        capabilities = read_member(request.params, "capabilities", dict[str, Any]) or {}
        payload = encode_json([secrets.token_urlsafe(12), _select_capabilities(capabilities)])
        session_id = self._signer.sign_id(base64.urlsafe_b64encode(payload), caller)
        response = build_result_response(request.id, {"protocolVersion": revision} | description)
        response.headers.append((SESSION_HEADER, session_id))
        return response

    def find_session(self, scope: AsgiScope, caller: Caller) -> ClientSession:
        """Return the request's session. Raise `GuardError` if it was not issued to `caller`.

        The requests of one caller that have no session ID share a session without capabilities.
        """
        session: ClientSession | None = scope.get(SESSION_SCOPE_KEY)
        if session is not None:
            return session
        session_id = dict(scope["headers"]).get(SESSION_HEADER)
        key = caller.issuer, caller.subject, caller.client_id, session_id
        if (session := self._sessions.get(key)) is None:
            capabilities = {} if session_id is None else self._read_capabilities(session_id, caller)
            session = self._sessions[key] = ClientSession(capabilities)
        elif session.is_closed and session_id is not None:
            raise build_unknown_session_error()
        if scope["method"] == "DELETE":  # Later requests must find that the session is closed.
            self.retain_session(session, caller)
        return session

    def retain_session(self, session: ClientSession, caller: Caller) -> None:
        """Keep the state of `session` while it is among the most recent sessions of its user."""
        user = caller.issuer, caller.subject
        sessions = self._retained_sessions.pop(user, deque(maxlen=MAX_RETAINED_SESSIONS_PER_USER))
        if session not in sessions:
            sessions.append(session)
        self._retained_sessions[user] = sessions
        if len(self._retained_sessions) > MAX_RETAINED_USERS:
            del self._retained_sessions[next(iter(self._retained_sessions))]

    def handle_message(
        self, session: ClientSession, message: Envelope, caller: Caller
    ) -> HttpResponse | None:
        """Return the response to a notification, a response, `ping` or `logging/setLevel`.

        Return None for any other `message`. Raise `GuardError` if `message` is invalid.
        """
        if not message.method:
            if (callback := session.response_callbacks.pop(message.id, None)) is None:
                description = "No server request awaits this response in this gateway worker."
                raise GuardError("unknown_request", description)
            callback(message)
        elif message.id is not None:
            return self._handle_request(session, message, caller)
        elif message.method == "notifications/cancelled":
            request_id = read_member(message.params, "requestId", int)
            if request_id is None:
                request_id = read_member(message.params, "requestId", str)  # type: ignore[assignment]
            if cancel_request := session.cancel_callbacks.get(request_id):
                cancel_request()
        return build_empty_response(202)

    def _handle_request(
        self, session: ClientSession, request: Envelope, caller: Caller
    ) -> HttpResponse | None:
        if request.method == "logging/setLevel":
            if (level := read_member(request.params, "level", str)) not in LOG_LEVELS:
                description = f"params.level must be one of {', '.join(LOG_LEVELS)}."
                raise GuardError("invalid_params", description, 200, INVALID_PARAMS)
            session.log_level = level
            self.retain_session(session, caller)
        elif request.method != "ping":
            return None
        return build_result_response(request.id, {})

    def _read_capabilities(self, session_id: bytes, caller: Caller) -> JsonObject:
        if (payload := self._signer.verify_id(session_id, caller)) is None:
            raise build_unknown_session_error()
        return msgspec.json.decode(base64.urlsafe_b64decode(payload), type=tuple[str, JsonObject])[
            1
        ]


def _select_capabilities(capabilities: JsonObject) -> JsonObject:
    """Return the client capabilities that a stateless server can use, within a header's size."""
    selected = {
        name: value
        for name in (*_INPUT_CAPABILITY_NAMES, "extensions")
        if isinstance(value := capabilities.get(name), dict)
    }
    selected.get("extensions", {}).pop(TASKS_EXTENSION, None)
    if len(encode_json(selected)) <= _MAX_CAPABILITIES_BYTES:
        return selected
    return {name: {} for name in _INPUT_CAPABILITY_NAMES if name in selected}


def build_result_response(request_id: RequestId, result: JsonObject) -> HttpResponse:
    return build_json_response(200, {"jsonrpc": "2.0", "id": request_id, "result": result}, [])


def build_empty_response(status: int) -> HttpResponse:
    return HttpResponse(status, [(b"content-length", b"0")])
