"""The paths that a sandboxed process can change, whose content the gateway must not trust."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from authz.common.files import read_toml
from authz.common.json_depth import decode_json
from authz.errors import ConfigurationError
from authz.gateway.server_table import normalize_server_table
from authz.gateway.settings import SandboxSettings, UpstreamSettings


class ServerEntry(msgspec.Struct):
    """The keys of a `[[servers]]` table that determine its program and its writable paths."""

    command: tuple[str, ...] = ()
    env: dict[str, object] = {}
    sandbox: SandboxSettings | bool = True


class _TrustedFileKeys(msgspec.Struct):
    ca_file: str = ""
    master_key_command: tuple[str, ...] = ()


class WritablePaths:
    """The `sandbox.write` paths of `settings`, and of every other server in its settings file.

    They also include each path in which a process has been started before, until the operator
    deletes its record from `state_directory`. The constructor raises `ConfigurationError` if such
    a path, or one of `settings`, contains a trusted path.
    """

    def __init__(self, settings: UpstreamSettings, state_directory: Path) -> None:
        self._settings = settings
        self._settings_file = Path(settings.settings_file).absolute()
        self._record_directory = state_directory / "writable"
        self._roots: set[Path] = set()
        self.servers: list[ServerEntry] = []
        links: dict[Path, Path] = {}
        paths = _list_trusted_paths(self._settings_file)
        self._trusted_paths = [*(self.resolve_path(path, links) for path in paths), *links]
        self.load_paths()
        for path in self._list_write_paths(settings.sandbox):
            if trusted_path := self.find_trusted_path(self.resolve_path(path)):
                raise ConfigurationError(
                    f"sandbox.write lists {path}, so a process could change the settings or the "
                    f"code that authz loads from {trusted_path}. List a narrower path, or "
                    "list this one in sandbox.read."
                )
        for root in self._list_recorded_roots():
            if trusted_path := self.find_trusted_path(root):
                raise ConfigurationError(
                    f"the gateway loads settings or code from {trusted_path}, which a sandboxed "
                    f"process could have changed.{self.format_record_hint(root)}"
                )

    def load_paths(self) -> None:
        """Add the paths that are recorded or in the settings file, which may have a new server."""
        with suppress(ConfigurationError, msgspec.ValidationError):
            tables = read_toml(self._settings_file).get("servers", [])
            self.servers = list(_parse_entries(msgspec.convert(tables, list[dict[str, Any]])))
        recorded_roots = self._list_recorded_roots()
        self._roots.update(root for root in recorded_roots if not self.find_trusted_path(root))
        sandboxes = self._settings.sandbox, *(server.sandbox for server in self.servers)
        # A path sorts after its ancestors, so that no link in one of them is followed.
        for path in sorted(path for item in sandboxes for path in self._list_write_paths(item)):
            # A server whose path contains a trusted path never starts.
            if not self.find_trusted_path(root := self.resolve_path(path)):
                self._roots.add(root)

    def record_paths(self) -> None:
        """Record this server's paths before a process gets them. Raise `OSError` on failure."""
        for path in map(self.resolve_path, self._list_write_paths(self._settings.sandbox)):
            self._record_directory.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                self._get_record(path).symlink_to(path)

    def format_record_hint(self, path: Path) -> str:
        """Return the sentence that tells how to trust the resolved `path` again, or else ""."""
        for root in *reversed(path.parents), path:
            if (record := self._get_record(root)).is_symlink():
                return (
                    f" If no server lists {root} in sandbox.write any more, check its content, "
                    f"delete the link {record}, and restart the gateway."
                )
        return ""

    def find_trusted_path(self, root: Path) -> Path | None:
        """Return a path in the resolved `root` from which the gateway loads settings or code."""
        return next((path for path in self._trusted_paths if path.is_relative_to(root)), None)

    def is_writable(self, path: Path) -> bool:
        """Return whether a process can change the content of the resolved `path`."""
        return not self._roots.isdisjoint((path, *path.parents))

    def is_replaceable(self, path: Path) -> bool:
        """Return whether a process can replace the file to which the absolute `path` leads."""
        return self.is_writable(self.resolve_path(path).parent)

    def resolve_path(self, path: Path, links: dict[Path, Path] | None = None) -> Path:
        """Resolve the absolute `path`, but follow no symbolic link in a writable directory.

        Add each link that is followed to `links`, with its target.
        """
        result = Path("/")
        for part in path.parts[1:]:
            result = result.parent if part == ".." else result / part
            # `exists` is false for a loop.
            if result.is_symlink() and not self.is_writable(result.parent) and result.exists():
                target = result.readlink()
                if links is not None:
                    links[result] = target
                result = self.resolve_path(result.parent / target, links)
        return result

    def _get_record(self, root: Path) -> Path:
        return self._record_directory / hashlib.sha256(bytes(root)).hexdigest()[:16]

    def _list_recorded_roots(self) -> list[Path]:
        return [path.readlink() for path in self._record_directory.glob("*") if path.is_symlink()]

    def _list_write_paths(self, sandbox: SandboxSettings | bool) -> list[Path]:
        texts = sandbox.write if isinstance(sandbox, SandboxSettings) else ()
        return [self._settings_file.parent / os.path.expanduser(text) for text in texts]  # noqa: PTH111


def _parse_entries(tables: list[dict[str, Any]]) -> Iterator[ServerEntry]:
    """Yield the valid `tables`. An invalid one must not hide the paths of the others."""
    for table in tables:
        with suppress(ConfigurationError, msgspec.ValidationError):
            yield msgspec.convert(normalize_server_table(table, ()), ServerEntry)


def _list_trusted_files(settings_file: Path) -> Iterator[Path]:
    """Yield the files of `ca_file` and `master_key_command`, also if a variable sets them."""
    texts = [os.environ.get("AUTHZ_CA_FILE", "")]
    words: list[str] = []
    with suppress(ConfigurationError, msgspec.ValidationError):
        keys = msgspec.convert(read_toml(settings_file), _TrustedFileKeys)
        texts.append(keys.ca_file)
        words += keys.master_key_command
    with suppress(msgspec.DecodeError):
        words += decode_json(os.environ.get("AUTHZ_MASTER_KEY_COMMAND", "[]"), list[str])
    for text in *texts, *(word.rpartition("=")[2] for word in words):
        if os.path.isfile(path := settings_file.parent / os.path.expanduser(text)):  # noqa: PTH111, PTH113
            yield path


def _list_trusted_paths(settings_file: Path) -> Iterator[Path]:
    """Yield the paths from which the gateway, the server and the CLI load settings and code."""
    server_file = Path(os.environ.get("AUTHZ_CONFIG") or settings_file.with_name("authz.toml"))
    for file in settings_file, server_file.absolute():
        yield file.parent
        yield from _list_trusted_files(file)
    for name in "SSL_CERT_FILE", "SSL_CERT_DIR":
        for text in filter(None, os.environ.get(name, "").split(os.pathsep)):
            yield Path(text).absolute()
    yield Path(__file__).parents[2]
    for text in os.path.expanduser("~"), sys.prefix, *sys.path, *os.get_exec_path():  # noqa: PTH111
        yield Path(text).absolute()
