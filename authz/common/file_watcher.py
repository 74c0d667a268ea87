"""Change detection for files that are reloaded while a server runs.

Detection is by polling, with no thread or file descriptor, so a forked worker inherits a usable
watcher. Each poll resolves the path again, which detects a replaced symlink (as in a Kubernetes
volume) and a file that did not exist at startup. An event-based library such as watchfiles would
need a new watch in each of those cases, and cannot report synchronously whether a file changed
while it was being loaded.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class FileStamp(NamedTuple):
    """The `stat` fields that identify one version of a file. All are 0 if `stat` fails."""

    path: Path
    inode: int = 0
    size: int = 0
    timestamp_ns: int = 0


class FileWatcher[T]:
    """Debounces changes, so that a file that is written in several steps is loaded only once.

    `take_snapshot` returns a comparable value that represents the watched files. Create the watcher
    before the files are first loaded, so that a change during that load is detected.
    """

    def __init__(self, take_snapshot: Callable[[], T]) -> None:
        self.take_snapshot = take_snapshot
        self.polled_snapshot = take_snapshot()
        self._loaded_snapshot = self.polled_snapshot
        self._should_retry = False

    def poll_for_change(self) -> bool:
        """Return True if the files differ from the loaded version and match the previous poll."""
        previous_snapshot = self.polled_snapshot
        self.polled_snapshot = self.take_snapshot()
        if self.polled_snapshot != previous_snapshot:
            return False
        return self._should_retry or self.polled_snapshot != self._loaded_snapshot

    def has_changed_since(self, snapshot: T) -> bool:
        return self.take_snapshot() != snapshot

    def mark_loaded(self, snapshot: T) -> None:
        """Stop reporting `snapshot` as a change, whether its content was valid or not."""
        self._loaded_snapshot = snapshot
        self._should_retry = False

    def request_retry(self) -> None:
        """Report a change until the next `mark_loaded`, even if the files are not modified."""
        self._should_retry = True


def read_file_stamp(path: Path, *, use_ctime: bool = False) -> FileStamp:
    """Return the stamp of `path`. With `use_ctime`, a change of owner or mode also alters it."""
    try:
        stat_result = path.stat()
    except OSError:  # The caller reports the error when it reads the file.
        return FileStamp(path)
    timestamp_ns = stat_result.st_ctime_ns if use_ctime else stat_result.st_mtime_ns
    return FileStamp(path, stat_result.st_ino, stat_result.st_size, timestamp_ns)


def read_directory_stamps(directory: Path, pattern: str) -> list[FileStamp]:
    """Return the ctime stamps of the files in `directory` that match `pattern`, sorted by path.

    Return an empty list if `directory` does not exist. If `directory` cannot be listed, return only
    its own stamp, so that the caller fails to read that path and reports the error.
    """
    try:
        paths = [path for path in directory.iterdir() if path.match(pattern)]
    except FileNotFoundError:
        return []
    except OSError:
        paths = [directory]
    return sorted(read_file_stamp(path, use_ctime=True) for path in paths)


def read_file_snapshot(path: Path) -> bytes | None:
    """Return the content of `path`, or None if it is unreadable.

    Unlike a stamp, the content differs after an edit that preserves the size and the timestamp.
    """
    try:
        return path.read_bytes()
    except OSError:
        return None
