"""A server's lock at run time: which definitions are approved, and which have been hidden."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Raw

from authz.common.cache import BoundedCache
from authz.common.file_watcher import FileWatcher, read_file_stamp
from authz.common.logging import log_event
from authz.errors import ConfigurationError
from authz.gateway.list_limits import ListDecoder
from authz.gateway.locks.file import Definition, read_definitions
from authz.gateway.locks.pending import PendingDefinitions

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_CACHED_PAGE_COUNT = 8
_MAX_CACHED_PAGE_BYTES = 1 << 20

logger = logging.getLogger("authz.gateway")


class CheckedTools(msgspec.Struct, frozen=True):
    """A list of tools, divided by a lock."""

    allowed_json: Raw
    allowed_names: frozenset[str]
    hidden: frozenset[Definition]


class ApprovedDefinitions:
    """One version of a lock file."""

    def __init__(self, definitions: frozenset[Definition]) -> None:
        self.definitions = definitions
        self.names = frozenset(definition.name for definition in definitions)
        self._checked_pages = BoundedCache[bytes, CheckedTools](_CACHED_PAGE_COUNT)

    def check_page(self, tools_json: bytes) -> CheckedTools:
        """Check a JSON array of tools. Raise `msgspec.DecodeError` if it is invalid or too long."""
        if (checked := self._checked_pages.get(tools_json)) is None:
            checked = self.check_tools(ListDecoder().decode_page(tools_json))
            if len(tools_json) <= _MAX_CACHED_PAGE_BYTES:
                self._checked_pages.put(tools_json, checked)
        return checked

    def check_tools(self, tools: Iterable[bytes | Raw]) -> CheckedTools:
        allowed_tools: dict[str, object] = {}
        hidden = set()
        for tool_json in tools:
            with suppress(msgspec.DecodeError):
                definition = Definition.from_tool(tool_json)
                assert definition.name is not None
                if definition in self.definitions:
                    # The decoded value is sent, because another parser could read a duplicate key
                    # or a long number in `tool_json` differently.
                    allowed_tools.setdefault(definition.name, msgspec.json.decode(tool_json))
                else:
                    hidden.add(definition)
        # If two tools have one name, a call could run either of them.
        for definition in hidden:
            allowed_tools.pop(definition.name or "", None)
        allowed_json = Raw(msgspec.json.encode(list(allowed_tools.values())))
        return CheckedTools(allowed_json, frozenset(allowed_tools), frozenset(hidden))


class ToolLock:
    """The lock file `path` of the server at `resource`.

    The constructor raises `ConfigurationError` if the file is missing or invalid.
    """

    def __init__(
        self,
        path: Path,
        resource: str,
        metrics_registry: CollectorRegistry | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._path, self._resource, self.clock = path, resource, clock
        self._pending_gauge = None
        if metrics_registry is not None:
            # prometheus_client reads the path of its multiprocess directory at import time.
            from authz.gateway.locks.metrics import get_pending_gauge

            self._pending_gauge = get_pending_gauge(metrics_registry).labels(resource)
        self._watcher = FileWatcher(partial(read_file_stamp, path, use_ctime=True))
        if not path.exists():
            raise ConfigurationError(
                f"tool_lock is {path}, which does not exist. Restore the file, or create it with "
                "`authz servers diff` and `authz servers approve`."
            )
        self.approved = ApprovedDefinitions(read_definitions(path))
        self.pending = PendingDefinitions(path)
        self._latest_list: CheckedTools | None = None
        # The latest times at which every tool, and each approved name, may have changed.
        self.list_change_time = float("-inf")
        self.tool_change_times: dict[str | None, float] = {}
        self._has_write_failed = False

    def record_tools(self, viewer: str, tools: CheckedTools, *, is_complete: bool) -> None:
        """Record a list that was sent to `viewer`. If not `is_complete`, it is one of its pages."""
        if is_complete:
            self._latest_list = tools
        if not (tools.hidden or self.pending.observations):
            return
        self._mark_changed(tools.hidden)
        names = {definition.name for definition in tools.hidden} | tools.allowed_names
        self.pending.record_response(
            viewer, tools.hidden, lambda name: name is not None and (is_complete or name in names)
        )

    def _mark_changed(self, hidden: Iterable[Definition]) -> None:
        names = self.approved.names.intersection(definition.name for definition in hidden)
        self.tool_change_times |= dict.fromkeys(names, self.clock())

    def count_allowed_tools(self) -> int | None:
        """Return the number of approved tools in the latest complete list, or None before one."""
        if (tools := self._latest_list) is None:
            return None
        newly_approved = {item.name for item in tools.hidden & self.approved.definitions}
        return len(tools.allowed_names & self.approved.names | newly_approved)

    def record_instructions(self, viewer: str, instructions: str | None) -> None:
        is_hidden = instructions and not self.allows_instructions(instructions)
        hidden = [Definition.from_instructions(instructions)] if is_hidden else []
        self.pending.record_response(viewer, hidden, lambda name: name is None)

    def allows_instructions(self, instructions: str) -> bool:
        return Definition.from_instructions(instructions) in self.approved.definitions

    def sync_files(self) -> None:
        """Reload the lock file if it has changed, and store the pending definitions. Blocks."""
        self.reload_if_changed(suppress_logs=True)  # The parent process logs each reload.
        known_definitions = self.pending.observations.keys()
        try:
            self.pending.sync_directory(self.approved.definitions)
        except OSError as error:
            if not self._has_write_failed:
                cause = f"{error}. `authz servers diff` shows only what it can list itself."
                self._log_event("tool_lock.unwritable", logging.WARNING, cause=cause)
            self._has_write_failed = True
        # Another worker has received these definitions.
        self._mark_changed(self.pending.observations.keys() - known_definitions)
        if self._pending_gauge:
            self._pending_gauge.set(len(self.pending.observations))

    def close(self) -> None:
        if self._pending_gauge:
            self._pending_gauge.set(0)

    def reload_if_changed(self, *, suppress_logs: bool = False) -> None:
        """Poll the file. After an invalid edit, the last valid version is kept."""
        if not self._watcher.poll_for_change():
            return
        self._watcher.mark_loaded(self._watcher.polled_snapshot)
        try:
            self.approved = ApprovedDefinitions(read_definitions(self._path))
        except ConfigurationError as error:
            if not suppress_logs:
                self._log_event("tool_lock.refused", logging.ERROR, cause=str(error))
        else:
            self.list_change_time = self.clock()
            if not suppress_logs:
                self._log_event("tool_lock.reloaded", logging.INFO)

    def _log_event(self, event: str, level: int, **fields: str) -> None:
        log_event(logger, event, level, resource=self._resource, **fields)
