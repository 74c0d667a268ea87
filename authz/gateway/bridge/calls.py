"""A request to an MCP server that is in flight, and the queue of its messages."""

import asyncio
import copy
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from authz.common.memory_budget import Reservation
from authz.gateway.bridge.messages import Envelope
from authz.gateway.message_budget import build_budget_error, create_reservation, get_current_user
from authz.guard.identity import Caller
from authz.guard.mcp.errors import GuardError
from authz.guard.middleware.asgi_scope import REQUEST_SCOPE_KEY, AsgiScope

MAX_QUEUED_MESSAGES = 256
MAX_QUEUED_BYTES = 4 << 20


class MessageQueue:
    """A bounded queue for one consumer. The producer never waits, so a consumer cannot stall it."""

    __slots__ = ("_entries", "_error", "_waiter", "byte_count")

    def __init__(self) -> None:
        self._entries: deque[tuple[Envelope, int]] = deque()
        self.byte_count = 0
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put_message(self, message: Envelope, byte_count: int = 0) -> bool:
        """Append `message`. Return False if the queue is full, unless `message` is a response."""
        is_full = len(self._entries) >= MAX_QUEUED_MESSAGES or self.byte_count > MAX_QUEUED_BYTES
        if is_full and message.method:
            return False
        self._entries.append((message, byte_count))
        self.byte_count += byte_count
        self._wake_consumer()
        return True

    def set_error(self, error: Exception) -> None:
        """Make `get_message` raise `error` after the queued messages. The first error is kept."""
        self._error = self._error or error
        self._wake_consumer()

    def move_messages(self, target: MessageQueue) -> None:
        while self._entries:
            target.put_message(*self._entries.popleft())
        self.byte_count = 0
        if self._error:
            target.set_error(self._error)

    async def get_message(self, timeout: float | None) -> Envelope | None:
        """Return the next message, or None if there is none within `timeout` seconds."""
        if not self._entries and self._error is None:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self._wake_consumer)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        if self._entries:
            message, byte_count = self._entries.popleft()
            self.byte_count -= byte_count
            return message
        if error := self._error:
            # Several queues can share a `GuardError`, which must not accumulate their tracebacks.
            raise copy.copy(error) if isinstance(error, GuardError) else error
        return None

    def _wake_consumer(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


@dataclass(eq=False, slots=True)
class Call:
    """One request on a `Connection`."""

    method: str
    # The client request that caused the call, or None if the gateway makes the call for itself.
    scope: AsgiScope | None = None
    # Identifies the client that may receive log messages and server requests during the call.
    owner: Hashable = None
    user: Hashable = field(default_factory=get_current_user)
    queue: MessageQueue = field(default_factory=MessageQueue)
    # The request ID that the server sees, which is also the progress token.
    id: int = 0
    # The IDs of the server requests that were attributed to the call and await a response.
    server_request_ids: set[int | str] = field(default_factory=set)
    # True while the client collects the input that the server has requested.
    is_suspended: bool = False
    # The server's ID of the task whose result the call awaits.
    task_id: str | None = None
    # Covers `queue` and `retained_byte_count` until `Connection.end_call`.
    reservation: Reservation = field(default_factory=create_reservation)
    # The size of the messages that the call keeps while it is suspended.
    retained_byte_count: int = 0

    @property
    def caller(self) -> Caller | None:
        return None if self.scope is None else self.scope[REQUEST_SCOPE_KEY].caller

    def deliver_message(self, message: Envelope, byte_count: int) -> bool:
        """Queue `message`, and return True. The call fails if the memory budget is exhausted."""
        if self.reservation.resize(self.retained_byte_count + self.queue.byte_count + byte_count):
            return self.queue.put_message(message, byte_count)
        self.queue.set_error(build_budget_error())
        return False


@dataclass(frozen=True, slots=True)
class SuspendedCall:
    """A call to a server of a 2025 revision whose `request` awaits the client's retry."""

    call: Call
    request: Envelope
    # The caller, method, target and arguments, which the retry must repeat.
    binding: Hashable
