"""A connection over one ordered stream of messages, such as a child process's stdio."""

import asyncio
import itertools
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Protocol

from authz.common.logging import log_event
from authz.gateway.approvals import check_call_sendable, mark_call_sent
from authz.gateway.bridge.calls import Call
from authz.gateway.bridge.connection import Connection
from authz.gateway.bridge.handshake import negotiate_revision
from authz.gateway.bridge.messages import parse_envelope
from authz.gateway.errors import build_upstream_error
from authz.gateway.message_budget import build_budget_error
from authz.guard.mcp.errors import GuardError
from authz.guard.mcp.headers import STATELESS_REVISION
from authz.guard.mcp.methods import CUSTOM_METHOD, METHODS

PROBE_TIMEOUT = 3
# A package runner such as npx downloads the server on its first start.
STARTUP_TIMEOUT = 120
MAX_CONSECUTIVE_INVALID_MESSAGES = 1000
# After this many silent seconds, an invalid line is taken for the response to the only call. The
# TypeScript SDK's client stops waiting after 60 seconds.
INVALID_OUTPUT_TIMEOUT = 30

_MESSAGES_PER_YIELD = 32
_ID_SEARCH_BYTES = 100
# SDKs write the ID either before or after the result.
_LEADING_ID = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?"id"\s*:\s*(\d+)')
_ENVELOPE_START = re.compile(rb'\s*\{\s*"(?:jsonrpc|result)"')
_TRAILING_ID = re.compile(rb'"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$')

logger = logging.getLogger("authz.gateway")


class TransportError(Exception):
    """A transport has failed. The message is a sentence for the client, without internal detail."""


class MessageDroppedError(Exception):
    """A transport had no memory budget for a line. `excerpt` contains the line's two ends."""

    def __init__(self, excerpt: bytes) -> None:
        super().__init__()
        self.excerpt = excerpt


class Transport(Protocol):
    """Carries JSON-RPC messages, each of which is one line without its line ending."""

    def send_message(self, message: bytes) -> None:
        """Buffer `message` without waiting. Raise `TransportError` if closed or over its bound."""

    async def receive_message(self) -> bytes:
        """Return the next line, which need not be valid. Raise `TransportError` at the end.

        For an oversize line, a transport can return its first and last 100 bytes, joined by a NUL
        byte. Then only the call whose ID is in that text fails. It can also raise
        `MessageDroppedError`, and stay usable.
        """

    async def close(self) -> None:
        """Release the transport within a deadline. This method can be called repeatedly."""


class StreamConnection(Connection):
    """A `Connection` over `transport`. Use `open_connection` to create one."""

    def __init__(self, transport: Transport, *, is_shared: bool, timeout: float) -> None:
        super().__init__(is_shared=is_shared, timeout=timeout)
        self.transport = transport
        self._invalid_output_timer: asyncio.TimerHandle | None = None
        # True once a valid message has followed an invalid line during a call.
        self._prints_debug_output = False
        self._reader_task = asyncio.create_task(self._read_messages(), context=Context())

    def send_message(self, message: bytes) -> None:
        with suppress(TransportError):
            self.transport.send_message(_escape_line_separators(message))

    async def close(self) -> None:
        await super().close()
        self._reader_task.cancel()
        await self.transport.close()

    def _transmit_request(self, call: Call, message: bytes) -> None:
        if call.scope is not None:
            check_call_sendable(call.scope)
        try:
            self.transport.send_message(_escape_line_separators(message))
        except TransportError as error:
            raise build_upstream_error(f"{error} The call did not run.") from None
        if call.scope is not None:
            mark_call_sent(call.scope)

    async def _read_messages(self) -> None:
        """Route the messages until the transport fails, and then close the transport."""
        cause = "The connection to the MCP server failed."
        try:
            await self._route_messages()
        except TransportError as error:
            cause = str(error)
        finally:
            self.set_error(build_upstream_error(cause))
        await self.transport.close()

    async def _route_messages(self) -> None:
        invalid_count = 0
        for message_count in itertools.count(1):
            try:
                data = await self.transport.receive_message()
            except MessageDroppedError as error:
                if call := self.calls.get(_find_response_id(error.excerpt) or 0):
                    self.fail_call(call, build_budget_error())
                continue
            try:
                message = parse_envelope(data)
            except ValueError:
                # Many servers print a banner or debug output, so an invalid line is not fatal.
                self._fail_invalid_response(data)
                if not self.has_invalid_output:
                    self.has_invalid_output = True
                    log_event(logger, "upstream.invalid_output", logging.WARNING, bytes=len(data))
                if (invalid_count := invalid_count + 1) > MAX_CONSECUTIVE_INVALID_MESSAGES:
                    raise TransportError("The MCP server's output is not JSON-RPC.") from None
            else:
                invalid_count = 0
                if timer := self._invalid_output_timer:
                    timer.cancel()
                    self._invalid_output_timer, self._prints_debug_output = None, True
                self.route_message(message, len(data))
                del message  # An idle connection must not keep its last result in memory.
            del data
            # `receive_message` does not suspend while it has buffered lines.
            if message_count % _MESSAGES_PER_YIELD == 0:
                await asyncio.sleep(0)

    def _fail_invalid_response(self, data: bytes) -> None:
        call_id = _find_response_id(data)
        call = self._find_single_call() if call_id is None else self.calls.get(call_id)
        if call is None:
            return
        if call_id is not None or _ENVELOPE_START.match(data):
            message = "The MCP server's response is too large, or is not valid JSON-RPC."
            self.fail_call(call, build_upstream_error(f"{message} The call may have run."))
        elif call.owner is not None and data.strip() and not self._prints_debug_output:
            if self._invalid_output_timer:
                self._invalid_output_timer.cancel()
            self._invalid_output_timer = asyncio.get_running_loop().call_later(
                INVALID_OUTPUT_TIMEOUT, self._fail_silent_call, call.id
            )

    def _find_single_call(self) -> Call | None:
        """Return the call to which a line without an ID belongs: a user's only call, if any."""
        if self.is_shared:
            return None
        calls = [
            call
            for call in self.calls.values()
            if not METHODS.get(call.method, CUSTOM_METHOD).is_stream
        ]
        return calls[0] if len(calls) == 1 else None

    def _fail_silent_call(self, call_id: int) -> None:
        self._invalid_output_timer = None
        if (call := self.calls.get(call_id)) and not call.server_request_ids:
            message = (
                "The MCP server wrote output that is not JSON-RPC, and then no response for "
                f"{INVALID_OUTPUT_TIMEOUT:g} s. It must log to stderr. The call may have run."
            )
            call.queue.set_error(build_upstream_error(message))


def _find_response_id(line: bytes) -> int | None:
    """Return the request ID at either end of `line`, which need not be valid JSON."""
    start, end = line[:_ID_SEARCH_BYTES], line[-_ID_SEARCH_BYTES:]
    match = _LEADING_ID.match(start) or _TRAILING_ID.search(end)
    return int(match[1]) if match else None


def _escape_line_separators(message: bytes) -> bytes:
    """Escape the characters that JSON strings allow, but on which line readers can split.

    For example, `readline` in Node.js splits on U+2028.
    """
    if not message.isascii():
        for character in "\x85\u2028\u2029":
            message = message.replace(character.encode(), b"\\u%04x" % ord(character))
    return message


async def open_connection(
    start_transport: Callable[[], Awaitable[Transport]],
    *,
    is_shared: bool,
    timeout: float,
    known_revision: str | None = None,
    probe_timeout: float = PROBE_TIMEOUT,
    startup_timeout: float = STARTUP_TIMEOUT,
) -> StreamConnection:
    """Start a transport and negotiate the revision. Raise `GuardError` on failure.

    If the server exits during the probe, `start_transport` is called a second time. The `revision`
    of an earlier connection to the same server, as `known_revision`, avoids a probe that fails.
    """
    should_probe = known_revision in (None, STATELESS_REVISION)
    while True:
        try:
            transport = await start_transport()
        except TransportError as error:
            raise build_upstream_error(f"{error} The call did not run.") from None
        connection = StreamConnection(transport, is_shared=is_shared, timeout=timeout)
        try:
            await negotiate_revision(
                connection, probe_timeout if should_probe else None, startup_timeout
            )
        except BaseException as error:
            has_exited = connection.is_closed
            await connection.close()
            if not (should_probe and has_exited and isinstance(error, GuardError)):
                raise
            should_probe = False
        else:
            return connection
