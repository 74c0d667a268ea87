"""Serves one request from a client of the stateless revision."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Hashable
from typing import Any

import msgspec
from msgspec import Raw

from authz.gateway.approvals import mark_call_sent
from authz.gateway.bridge.calls import Call, SuspendedCall
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.exchange import Exchange
from authz.gateway.bridge.messages import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LOG_LEVEL_KEY,
    VERSION_KEY,
    Envelope,
    JsonObject,
    encode_message,
    read_member,
    read_object,
)
from authz.gateway.bridge.translation import (
    build_stateless_error,
    build_stateless_result,
    build_url_input_result,
)
from authz.gateway.message_budget import reserve_bytes
from authz.guard.elicitation import INPUT_RESPONSES_KEY, REQUEST_STATE_KEY
from authz.guard.identity import caller
from authz.guard.mcp.errors import INVALID_PARAMS, METHOD_NOT_FOUND, GuardError
from authz.guard.mcp.message import get_first_byte
from authz.guard.mcp.methods import CUSTOM_METHOD, METHODS, TASK_METHOD_PREFIX
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY
from authz.guard.tokens.verifier import VerifiedToken

MAX_SUSPENDED_CALLS = 256

_STATELESS_META_KEYS = frozenset({VERSION_KEY, CAPABILITIES_KEY, CLIENT_INFO_KEY, LOG_LEVEL_KEY})
_INPUT_KEY = "input"
# A call to an HTTP server holds the client's body and the translated one.
_BODY_COPY_COUNT = 2
_REVOCATION_CHECK_INTERVAL = 0.25


class StatelessExchange(Exchange):
    """Presents the request of a 2025 server as an `input_required` result."""

    async def serve_request(self) -> None:
        connection, method = self._connection, self._request.method
        can_elicit = self._can_elicit()
        if connection.is_stateless:
            call = self._start_call(caller().client_id, self._params, self._meta)
        else:
            call = self._start_translated_call()
        try:
            message = await self._relay_notifications(call)
            if message.method:
                message = Envelope(result=self._suspend_call(call, message))
        finally:
            if not call.is_suspended:
                connection.end_call(call)
        status, result, error = 200, message.result, message.error
        if (
            error
            and can_elicit
            and (result := build_url_input_result(error, self._get_capabilities()))
        ):
            error = None
        if result is None:
            status, error = build_stateless_error(error or {})
        else:
            if method == "subscriptions/listen":
                self._restore_subscription_id(result)
            result = build_stateless_result(method, result)
        response = encode_message(id=self._request.id, result=result, error=error)
        del message, result, error  # A slow client must not keep two copies in memory.
        await self._response.send_final_message(response, status)

    def _get_log_level(self) -> str | None:
        return read_member(self._meta, LOG_LEVEL_KEY, str)

    def _get_capabilities(self) -> JsonObject:
        return read_member(self._meta, CAPABILITIES_KEY, dict[str, Any]) or {}

    def _can_elicit(self) -> bool:
        """Return whether the method allows `input_required`, and the user has declined nothing."""
        if not METHODS.get(self._request.method, CUSTOM_METHOD).is_round_trip:
            return False
        responses = read_object(self._params, INPUT_RESPONSES_KEY)
        return all(
            read_member(read_object(responses, key), "action", str) in (None, "accept")
            for key in responses
        )

    def _start_translated_call(self) -> Call:
        if self._request.method.startswith(TASK_METHOD_PREFIX):
            description = "The gateway cannot translate tasks between protocol revisions."
            raise GuardError("not_bridged", description, 404, METHOD_NOT_FOUND)
        if (state := read_member(self._params, REQUEST_STATE_KEY, str)) is not None:
            return self._resume_call(state)
        params = self._params
        for key in (REQUEST_STATE_KEY, INPUT_RESPONSES_KEY, "task"):
            params.pop(key, None)
        meta = {key: value for key, value in self._meta.items() if key not in _STATELESS_META_KEYS}
        return self._start_call(caller().client_id, params, meta)

    def _build_binding(self) -> Hashable:
        current_caller = caller()
        target = read_member(self._params, "name", str), read_member(self._params, "uri", str)
        owner = current_caller.issuer, current_caller.subject, current_caller.client_id
        # The guard authorizes the arguments of the retry, but the server keeps the original ones.
        arguments = read_member(self._params, "arguments", dict[str, Any])
        arguments_json = msgspec.json.encode(
            self._params.get("arguments") if arguments is None else arguments, order="sorted"
        )
        return owner, self._request.method, target, hashlib.sha256(arguments_json).digest()

    def _suspend_call(self, call: Call, request: Envelope) -> JsonObject:
        """Keep `call` in flight until the client retries, and return the result for the client."""
        connection, state = self._connection, secrets.token_urlsafe(16)
        # The guard releases the budget of the request body when this response ends.
        byte_count = _BODY_COPY_COUNT * self._response.request_byte_count
        call.retained_byte_count = byte_count + sum(map(len, (request.params or {}).values()))
        reserve_bytes(call.reservation, call.retained_byte_count + call.queue.byte_count)
        if len(connection.suspended_calls) >= MAX_SUSPENDED_CALLS:
            _cancel_suspended_call(connection, next(iter(connection.suspended_calls)))
        connection.suspended_calls[state] = SuspendedCall(call, request, self._build_binding())
        token = self._scope[REQUEST_SCOPE_KEY].verified_token
        _schedule_check(connection, state, token, time.monotonic() + connection.timeout)
        call.is_suspended = True
        input_request = {"method": request.method, "params": request.params or {}}
        return {
            "resultType": "input_required",
            "inputRequests": {_INPUT_KEY: input_request},
            REQUEST_STATE_KEY: state,
        }

    def _resume_call(self, state: str) -> Call:
        connection = self._connection
        suspended_call = connection.suspended_calls.get(state)
        if suspended_call is None or suspended_call.binding != self._build_binding():
            description = (
                "The requestState has expired, or belongs to another call or another worker of the "
                "gateway. Call again without it."
            )
            raise GuardError("unknown_request_state", description, 200, INVALID_PARAMS)
        result = self._read_input_response()
        mark_call_sent(self._scope)
        del connection.suspended_calls[state]
        call, request = suspended_call.call, suspended_call.request
        call.is_suspended = False
        if result is not None:
            call.server_request_ids.discard(request.id)
            connection.send_message(encode_message(id=request.id, result=result))
        elif call.id in connection.calls:
            call.queue.put_message(request)  # The client is asked again.
        return call

    def _read_input_response(self) -> Raw | None:
        if (responses := self._params.get(INPUT_RESPONSES_KEY)) is None:
            return None
        result = read_object(self._params, INPUT_RESPONSES_KEY).get(_INPUT_KEY)
        if any(
            value is not None and get_first_byte(value) != b"{" for value in (responses, result)
        ):
            description = (
                f"params.{INPUT_RESPONSES_KEY} must be an object whose values are objects."
            )
            raise GuardError("invalid_params", description, 200, INVALID_PARAMS)
        return result


def _schedule_check(
    connection: Connection, state: str, token: VerifiedToken, deadline: float
) -> None:
    """Cancel the suspended call `state` at `deadline`, or when `token` is revoked.

    The guard cannot do so, because no request is in flight.
    """

    def check_call() -> None:
        if state not in connection.suspended_calls:
            return
        if token.is_revoked or time.monotonic() >= deadline:
            _cancel_suspended_call(connection, state)
        else:
            _schedule_check(connection, state, token, deadline)

    asyncio.get_running_loop().call_later(_REVOCATION_CHECK_INTERVAL, check_call)


def _cancel_suspended_call(connection: Connection, state: str) -> None:
    connection.end_call(connection.suspended_calls.pop(state).call)
