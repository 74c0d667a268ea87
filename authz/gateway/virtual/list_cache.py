"""The cache of each caller's member lists, and the time for which a request waits for one."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial

from authz.gateway.bridge.messages import encode_json
from authz.gateway.virtual.access import TokenAccess
from authz.gateway.virtual.member_lists import MemberList, fetch_member_list
from authz.gateway.virtual.members import ClientRequest, Member
from authz.guard.identity import Caller
from authz.guard.tokens.verifier import VerifiedToken

# All times are in seconds. A list is reused for its TTL, within these limits. The upper limit also
# applies to a stopped process, which is not started only to repeat its list.
MIN_LIFETIME = 1
MAX_LIFETIME = 24 * 3600
# The wait for an HTTP member, and for a member that may have to start its process.
LIST_TIMEOUT = 3
COMMAND_LIST_TIMEOUT = 8
# The longest wait for a program that installs its package first. Many clients list only once.
INSTALLER_LIST_TIMEOUT = 25
_INSTALLER_NAMES = ("npx", "uvx")
# The wait if the member was slow last time, or if its list expired at most STALE_WINDOW ago.
REFRESH_TIMEOUT = 0.02
STALE_WINDOW = 60
# Such refreshes start at this interval. Together they would keep the event loop from responding.
REFRESH_INTERVAL = 0.005
MAX_CACHED_BYTES = 128 << 20
# The open list requests of one user to one member. They outlast the client's request.
MAX_FETCHES_PER_USER = 32

_ENTRY_OVERHEAD_BYTES = 1024


@dataclass(slots=True, eq=False)
class ListEntry:
    """The latest list, and the request that will replace it."""

    value: MemberList | None = None
    task: asyncio.Task[None] | None = None
    task_start_time: float = 0
    # The monotonic time until which a client's request waits for `task`.
    deadline: float = 0
    # True if a client has received its list without the result of `task`.
    is_late: bool = False
    byte_count: int = 0
    # The policy and lock that applied when the entry was created.
    rules: tuple[object, ...] = ()


class ListCache:
    """`notify_change` receives the caller and method of a list that has arrived late."""

    def __init__(self, notify_change: Callable[[Caller, str], None]) -> None:
        self._notify_change = notify_change
        self._entries: OrderedDict[Hashable, ListEntry] = OrderedDict()
        self._byte_count = 0
        # The member and the user of each task, and the number of tasks for each such pair.
        self._tasks: dict[asyncio.Task[None], Hashable] = {}
        self._task_counts: Counter[Hashable] = Counter()

    def request_list(
        self,
        request: ClientRequest,
        access: TokenAccess,
        member: Member,
        token: VerifiedToken,
        method: str,
        pending_count: int = 0,
    ) -> ListEntry:
        """Return the caller's entry, after starting its `task` if its value is not current.

        `pending_count` is the number of tasks for which `request` already waits.
        """
        key = _build_key(request, access, member, token, method)
        entry = self._get_valid_entry(key, member)
        now, change_time = time.monotonic(), member.get_change_time(token.caller)
        timeout = get_list_timeout(member.upstream.settings.command)
        if value := entry.value:
            is_unchanged = value.start_time > change_time
            lifetime = min(max(value.ttl, MIN_LIFETIME), MAX_LIFETIME)
            if not value.has_failed and member.upstream.is_process_stopped(token.caller):
                lifetime = MAX_LIFETIME
            age = now - value.end_time
            if is_unchanged and age < lifetime:
                return entry
            is_recent = is_unchanged and not value.has_failed and age < lifetime + STALE_WINDOW
            if is_recent or value.end_time - value.start_time > timeout:
                timeout = REFRESH_TIMEOUT
        owner = member, token.caller.issuer, token.caller.subject
        if self._task_counts[owner] >= MAX_FETCHES_PER_USER:
            if not (entry.value or entry.task):
                del self._entries[key]
        elif entry.task is None or entry.task_start_time < change_time:
            if entry.task and now - entry.task_start_time > timeout:
                timeout = REFRESH_TIMEOUT
            entry.task_start_time, entry.deadline = now, now + timeout
            delay = pending_count * REFRESH_INTERVAL if timeout == REFRESH_TIMEOUT else 0
            fetch_list = partial(fetch_member_list, request, member, token, method)
            notify_change = partial(self._notify_change, token.caller, method)
            entry.task = asyncio.create_task(
                self._refresh_entry(key, entry, delay, fetch_list, notify_change)
            )
            self._tasks[entry.task] = owner
            self._task_counts[owner] += 1
            entry.task.add_done_callback(self._remove_task)
        return entry

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _remove_task(self, task: asyncio.Task[None]) -> None:
        owner = self._tasks.pop(task)
        self._task_counts[owner] -= 1
        if not self._task_counts[owner]:
            del self._task_counts[owner]

    def _get_valid_entry(self, key: Hashable, member: Member) -> ListEntry:
        """Replace an outdated entry, so that the results of its open requests are not reused."""
        policy, lock = member.upstream.guard.policy, member.upstream.tool_lock
        rules = policy, lock and (lock.approved, set(lock.pending.observations))
        entry = self._entries.pop(key, None) or ListEntry(rules=rules)
        if entry.rules != rules or (entry.value and not entry.value.is_valid):
            self._byte_count -= entry.byte_count
            entry = ListEntry(rules=rules)
        self._entries[key] = entry
        return entry

    async def _refresh_entry(
        self,
        key: Hashable,
        entry: ListEntry,
        delay: float,
        fetch_list: Callable[[], Awaitable[MemberList]],
        notify_change: Callable[[], None],
    ) -> None:
        await asyncio.sleep(delay)
        value = await fetch_list()
        if entry.value and entry.value.start_time > value.start_time:
            return  # A later request has already completed.
        if entry.is_late and value.items != (entry.value.items if entry.value else []):
            notify_change()
        entry.value = value
        if entry.task is asyncio.current_task():
            entry.task, entry.is_late = None, False
        if self._entries.get(key) is entry:
            self._byte_count -= entry.byte_count
            entry.byte_count = value.byte_count + _ENTRY_OVERHEAD_BYTES
            self._byte_count += entry.byte_count
        while self._byte_count > MAX_CACHED_BYTES:
            self._byte_count -= self._entries.popitem(last=False)[1].byte_count


async def wait_for_lists(entries: list[ListEntry]) -> None:
    """Wait until each of `entries` has its new value or has reached its deadline.

    While there are items to return, wait at most COMMAND_LIST_TIMEOUT for each further list.
    """
    while pending_entries := {
        entry.task: entry
        for entry in entries
        if entry.task and not entry.task.done() and entry.deadline > time.monotonic()
    }:
        timeout = max(entry.deadline for entry in pending_entries.values()) - time.monotonic()
        if any(entry.value and entry.value.items for entry in entries):
            timeout = min(timeout, COMMAND_LIST_TIMEOUT)
        tasks, _ = await asyncio.wait(
            pending_entries, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )
        if not tasks:
            for entry in pending_entries.values():
                entry.deadline = 0  # Further lists do not wait for these members.
    for entry in entries:
        entry.is_late = entry.task is not None


def get_list_timeout(command: tuple[str, ...]) -> float:
    """Return the seconds to wait for a member with `command`, which is empty for an HTTP member."""
    if not command:
        return LIST_TIMEOUT
    is_installer = command[0].rpartition("/")[2] in _INSTALLER_NAMES
    return INSTALLER_LIST_TIMEOUT if is_installer else COMMAND_LIST_TIMEOUT


def _build_key(
    request: ClientRequest, access: TokenAccess, member: Member, token: VerifiedToken, method: str
) -> Hashable:
    """Return everything in `request` on which the list can depend."""
    context, session = request.context, request.session
    header_names = (name.lower().encode() for name in member.upstream.settings.pass_headers)
    selectors = (
        encode_json(session.capabilities) if session else bytes(context.message.meta.capabilities),
        request.scope["query_string"],
        *map(context.headers.get, (b"mcp-protocol-version", b"accept-language", *header_names)),
    )
    scopes = token.caller.scopes, token.caller.obtainable_scopes
    # The hash bounds the size of the values that a client chooses.
    return member, method, access.caller_key, scopes, hash(selectors)
