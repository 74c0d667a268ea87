"""A client's `subscriptions/listen` or GET stream, which merges one stream from each member."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Raw

from authz.gateway.bridge.messages import (
    SUBSCRIPTION_ID_KEY,
    Envelope,
    JsonObject,
    encode_json,
    encode_message,
    read_member,
    read_object,
)
from authz.gateway.bridge.subscriptions import LIST_NAMES
from authz.gateway.virtual.directory import MemberDirectory
from authz.gateway.virtual.members import ClientRequest, Member, ResponseReader
from authz.gateway.virtual.names import add_task_prefix, add_uri_prefix
from authz.gateway.virtual.rewriting import MESSAGE_PATTERN, apply_pattern
from authz.guard.mcp import sse
from authz.guard.mcp.errors import ChallengeError, GuardError, HttpResponse, PolicyDeniedError
from authz.guard.mcp.message import check_subscription_count
from authz.guard.middleware.asgi_stream import Send

# All times are in seconds. A stream keeps a member's process running, so the stream to a `command`
# member ends this long after the caller's last call, unless it has a resource or task subscription.
COMMAND_STREAM_TIMEOUT = 30
# The wait before a member's stream is opened again doubles between these limits.
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 1, 60
# The wait for the members to accept subscriptions to resources and tasks.
ACKNOWLEDGMENT_TIMEOUT = 8
# The wait for the other members, so that a change that follows the acknowledgment is not missed.
ATTACHMENT_TIMEOUT = 0.25

ACKNOWLEDGED_METHOD = "notifications/subscriptions/acknowledged"
_PREFIX_FUNCTIONS = {"resourceSubscriptions": add_uri_prefix, "taskIds": add_task_prefix}
_LIST_CHANGED_METHODS = {f"notifications/{name}/list_changed": name for name in LIST_NAMES}
_MAX_QUEUED_EVENTS = 16
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(eq=False)
class _Attachment:
    """The state of the stream from one member."""

    member: Member
    # The original URIs and task IDs of `subscriptions/listen`, by their key in its filter.
    requested: dict[str, list[str]]
    accepted: JsonObject = field(default_factory=dict)
    # Set once the member has accepted or refused the stream.
    has_responded: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: HttpResponse | GuardError | None = None
    last_call_time: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] = field(init=False)


class MergedStream:
    """The constructor raises `GuardError` if `request` names an unknown resource or task."""

    def __init__(self, request: ClientRequest, directory: MemberDirectory) -> None:
        self._request, self._directory, self.session = request, directory, request.session
        notifications = read_object(request.params, "notifications")
        self._list_names = [
            name
            for name in LIST_NAMES
            if request.session or read_member(notifications, f"{name}ListChanged", bool)
        ]
        self._list_filter = {f"{name}ListChanged": True for name in self._list_names}
        self._meta = (
            {} if request.session else {"_meta": {SUBSCRIPTION_ID_KEY: request.envelope.id}}
        )
        self._requested: dict[Member, dict[str, list[str]]] = defaultdict(dict)
        check_subscription_count(bytes(notifications.get("taskIds", b"")), "tasks")
        resolvers = directory.resolve_uri, directory.resolve_task_id
        for key, resolve_value in zip(_PREFIX_FUNCTIONS, resolvers, strict=True):
            for public_value in read_member(notifications, key, list[str]) or ():
                member, value = resolve_value(public_value)
                self._requested[member].setdefault(key, []).append(value)
        self._attachments: dict[Member, _Attachment] = {}
        self._events: asyncio.Queue[bytes] = asyncio.Queue(_MAX_QUEUED_EVENTS)

    async def serve_client(self, send: Send) -> HttpResponse | None:
        """Stream until cancelled, or return a member's refusal. Raise `GuardError` on failure."""
        try:
            await self._directory.access_cache.resolve_access(self._request.token)
            self._attach_members()
            if refusal := await self._wait_for_members():
                if isinstance(refusal, GuardError):
                    raise refusal
                return refusal
            self._request.pipeline.finalize_request(self._request.context)
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            event = self._build_first_event()
            with suppress(asyncio.QueueShutDown):
                while True:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                    event = await self._events.get()
            # A stream that ends without a result tells the client to subscribe again.
            await send({"type": "http.response.body", "body": b""})
            return None
        finally:
            for attachment in self._attachments.values():
                attachment.task.cancel()

    def close(self) -> None:
        self._events.shutdown()

    def replace_directory(self, directory: MemberDirectory) -> None:
        """Follow a change of the members."""
        self._directory = directory
        self.notify_change(*LIST_NAMES)
        for member in self._attachments.keys() - directory.members:
            attachment = self._attachments.pop(member)
            attachment.task.cancel()
            if attachment.requested:
                self.close()
        self._attach_members()

    def record_call(self, member: Member) -> None:
        """Listen to `member`, whose process a call is about to use."""
        attachment = self._attachments.get(member)
        if attachment and not attachment.task.done():
            attachment.last_call_time = time.monotonic()
        elif self._list_names and member.upstream.settings.command:
            self._attach_member(member)

    def notify_change(self, *list_names: str) -> None:
        for name in list_names:
            if name in self._list_names:
                try:
                    method = f"notifications/{name}/list_changed"
                    self._events.put_nowait(self._encode_event(method, {}))
                except asyncio.QueueFull, asyncio.QueueShutDown:
                    self.close()  # The client must learn of the gap.

    def _attach_members(self) -> None:
        for member in self._directory.members:
            is_needed = self._has_subscriptions(member) or (
                self._list_names and not member.upstream.settings.command
            )
            if is_needed and member not in self._attachments:
                self._attach_member(member)

    def _attach_member(self, member: Member) -> None:
        attachment = self._attachments[member] = _Attachment(
            member, self._requested.get(member, {})
        )
        attachment.task = asyncio.create_task(self._follow_member(attachment))

    def _has_subscriptions(self, member: Member) -> bool:
        session = self._request.session
        return bool(session.uris.get(member.resource) if session else member in self._requested)

    async def _wait_for_members(self) -> HttpResponse | GuardError | None:
        """Return the refusal of a resource or task, which fails the request as it does directly."""
        start_time = asyncio.get_running_loop().time()
        for attachment in list(self._attachments.values()):
            timeout = ACKNOWLEDGMENT_TIMEOUT if attachment.requested else ATTACHMENT_TIMEOUT
            with suppress(TimeoutError):
                async with asyncio.timeout_at(start_time + timeout):
                    await attachment.has_responded.wait()
            if attachment.refusal and attachment.requested:
                return attachment.refusal
        return None

    def _build_first_event(self) -> bytes:
        if self._request.session:
            return sse.KEEP_ALIVE_COMMENT
        accepted: JsonObject = dict(self._list_filter)
        for member, attachment in self._attachments.items():
            for key, values in attachment.requested.items():
                accepted_values = read_member(attachment.accepted, key, set[str]) or ()
                add_prefix = _PREFIX_FUNCTIONS[key]
                accepted.setdefault(key, []).extend(
                    add_prefix(member.name, value) for value in values if value in accepted_values
                )
        return self._encode_event(ACKNOWLEDGED_METHOD, {"notifications": accepted})

    async def _follow_member(self, attachment: _Attachment) -> None:
        """Relay the member's stream, and open it again after a failure."""
        member, delay, is_retry = attachment.member, MIN_RETRY_DELAY, False
        while True:
            start_time, should_retry = time.monotonic(), True
            try:
                should_retry = await self._relay_stream(attachment, is_retry=is_retry)
            except GuardError as error:
                attachment.refusal = error
                should_retry = not isinstance(error, PolicyDeniedError | ChallengeError)
            finally:
                attachment.has_responded.set()
            if any(key in attachment.accepted for key in attachment.requested):
                return self.close()
            is_on_demand = member.upstream.settings.command and not self._has_subscriptions(member)
            if attachment.requested or is_on_demand or not should_retry:
                return None
            if time.monotonic() - start_time > MAX_RETRY_DELAY:
                delay = MIN_RETRY_DELAY
            await asyncio.sleep(delay)
            delay, is_retry = min(2 * delay, MAX_RETRY_DELAY), True

    async def _relay_stream(self, attachment: _Attachment, *, is_retry: bool) -> bool:
        """Relay one response of the member. Return False if the member offers no such stream."""
        request, member = self._request, attachment.member
        token = await self._directory.require_token(request, member)
        message = Envelope()
        if request.session is None:
            notifications = Raw(encode_json(self._list_filter | attachment.requested))
            params = request.params | {"notifications": notifications}
            message = Envelope(request.envelope.id, request.envelope.method, params)

        def accept_stream() -> None:
            attachment.has_responded.set()
            if is_retry:  # The lists may have changed while no stream was open.
                self._report_change(member, *LIST_NAMES)

        async def relay_message(message: Envelope) -> None:
            if message.method == ACKNOWLEDGED_METHOD:
                attachment.accepted = read_object(message.params, "notifications")
                accept_stream()
            elif name := _LIST_CHANGED_METHODS.get(message.method):
                self._report_change(member, name)
            elif message.method and message.id is None:
                message_json = encode_json({"params": message.params or {}})
                params = apply_pattern(message_json, MESSAGE_PATTERN, member.name)["params"]
                with suppress(asyncio.QueueShutDown):
                    await self._events.put(self._encode_event(message.method, params))

        reader = ResponseReader(relay_message, accept_stream if request.session else None)
        sending = asyncio.create_task(
            member.send_request(
                request, token, message, reader.send_event, is_recorded=bool(attachment.requested)
            )
        )
        try:
            while not (await asyncio.wait([sending], timeout=COMMAND_STREAM_TIMEOUT))[0]:
                is_idle = time.monotonic() - attachment.last_call_time >= COMMAND_STREAM_TIMEOUT
                has_process = bool(member.upstream.settings.command)
                if is_idle and has_process and not self._has_subscriptions(member):
                    return False
        finally:
            sending.cancel()
            reader.close()
        context = sending.result()
        if token.is_revoked:
            self._report_change(member, *LIST_NAMES)
        if reader.is_stream:
            return request.session is not None or bool(attachment.accepted)
        status = reader.response.status
        # The failure of one member leaves only its own subscriptions unacknowledged.
        if context.outcome in ("refused", "held"):
            attachment.refusal = reader.response
        return status >= 500 or status == 429

    def _report_change(self, member: Member, *list_names: str) -> None:
        member.expire_lists(self._request.token.caller)
        self.notify_change(*list_names)

    def _encode_event(self, method: str, params: JsonObject) -> bytes:
        return sse.encode_event(encode_message(method=method, params=params | self._meta))
