"""Builds the options of bubblewrap, which confines a child process."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from authz.common.logging import log_event
from authz.errors import ConfigurationError
from authz.gateway.settings import SandboxSettings
from authz.gateway.stdio.bubblewrap import find_bubblewrap
from authz.gateway.stdio.program import Program
from authz.gateway.stdio.protected_paths import ProtectedPaths
from authz.gateway.stdio.writable_paths import WritablePaths

# bwrap accepts 9,000 arguments.
_MAX_MOUNT_COUNT = 2500
_TEMP_DIRECTORY = "/tmp"  # noqa: S108
_SYSTEM_DIRECTORIES = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store")
# The rest of /etc can contain secrets, which a child of a gateway that runs as root could read.
_ETC_ENTRIES = """
    alternatives fonts gai.conf group host.conf hosts ld.so.cache localtime mime.types
    nsswitch.conf os-release passwd pki/ca-trust pki/tls/cert.pem pki/tls/certs protocols
    ca-certificates resolv.conf services ssl/cert.pem ssl/certs ssl/openssl.cnf timezone
""".split()  # noqa: SIM905
# Listing / does not expose these, because they contain devices and the sockets of other services.
_UNINHERITED_PATHS = {Path("/", name) for name in ("dev", "run", "sys", "tmp")}

logger = logging.getLogger("authz.gateway")


class Sandbox:
    """The sandbox of one server. The constructor raises `ConfigurationError` if it cannot work."""

    def __init__(
        self,
        settings: SandboxSettings,
        program: Program,
        extra_paths: Iterable[Path],
        settings_file: Path,
        state_directory: Path,
        writable_paths: WritablePaths,
    ) -> None:
        self.executable = find_bubblewrap(os.environ.get("PATH"))
        self.has_network = settings.network
        self.max_memory_bytes = settings.max_memory_mb << 20
        self._settings_file, self._state_directory = settings_file, state_directory
        self._writable_paths = writable_paths
        self._links: dict[Path, Path] = {}
        # True for a writable path.
        self._mounts: dict[Path, bool] = {}
        system_paths = [Path("/", name) for name in _SYSTEM_DIRECTORIES]
        system_paths += [Path("/etc", name) for name in _ETC_ENTRIES]
        for path in (*system_paths, *program.read_paths, *extra_paths):
            if path.exists():
                self._add_mount(path, is_writable=False)
        data_paths = [writable_paths.resolve_path(path) for path in program.data_paths]
        protected_paths = self._find_protected_paths(data_paths)
        # Whether each path that the settings or the arguments name is writable.
        self.granted_paths: dict[Path, bool] = {}
        for key, texts in ("read", settings.read), ("write", settings.write):
            for text in texts:
                path = settings_file.parent / os.path.expanduser(text)  # noqa: PTH111
                # A process must not be able to prevent the gateway's next start.
                if not writable_paths.is_replaceable(path):
                    _validate_listed_path(key, path, protected_paths)
                is_writable = key == "write"
                self.granted_paths[self._add_mount(path, is_writable=is_writable)] = is_writable
        # The directory arguments that are in no other path, and contain no code or protected file.
        self.unlisted_directories = [
            path
            for path in data_paths
            if path.is_dir()
            and self._get_access(path) is None
            and not any(mount.is_relative_to(path) for mount in self._mounts)
            and not writable_paths.find_trusted_path(path)
            and not protected_paths.is_protected(path)
            and not protected_paths.has_protected_descendant(path)
        ]
        for path, target in zip(program.data_paths, data_paths, strict=True):
            self.granted_paths[target] = is_writable = bool(self._get_access(target))
            self._add_mount(path, is_writable=is_writable)

    @contextmanager
    def open_options(
        self, home_directory: Path, environment: Mapping[str, str]
    ) -> Iterator[list[str | int]]:
        """Yield the options for one process. An integer is a descriptor that is closed at exit."""
        self._writable_paths.load_paths()
        self._writable_paths.record_paths()
        mounts = self._build_mounts(home_directory)
        options: list[str | int] = ["--share-net"] if self.has_network else []
        with ExitStack() as cleanup:
            for path, (option, *arguments) in sorted(mounts.items()):
                if not option.endswith("bind-try") or self._is_stable(path):
                    options += [option, *arguments, str(path)]
                # bwrap would follow a link with which a process replaces the path in the meantime.
                elif (descriptor := _open_without_links(path, cleanup)) is not None:
                    options += [option.replace("-try", "-fd"), descriptor, str(path)]
            working_directory = str(self._settings_file.parent.resolve())
            options += ["--dir", working_directory, "--chdir", working_directory]
            # A write that would be lost at exit must fail instead.
            for path in (*(path for path in mounts if mounts[path] == ["--tmpfs"]), Path("/")):
                options += ["--remount-ro", str(path)]
            for name, value in environment.items():
                options += ["--setenv", name, value]
            yield options

    def _build_mounts(self, home_directory: Path) -> dict[Path, list[str]]:
        """Return the option and the source of each destination. Raise `OSError` on failure."""
        protected_paths = self._find_protected_paths()
        mounts: dict[Path, list[str]] = {}
        # A path overrides its ancestors, which sort before it.
        for path, is_writable in sorted(self._mounts.items()):
            if self._get_access(path.parent) is not is_writable or self._is_uninherited(path):
                path_mounts = _list_mounts(path, is_writable, protected_paths)
                mounts.update(itertools.islice(path_mounts, _MAX_MOUNT_COUNT + 1))
                if len(mounts) > _MAX_MOUNT_COUNT:
                    raise OSError(f"{path} has too many entries next to protected files")
        for link, target in self._links.items():
            if self._get_access(link) is None or self._is_uninherited(link):
                mounts[link] = ["--symlink", str(target)]
        mounts[home_directory] = ["--bind", str(home_directory)]
        working_directory = self._settings_file.parent.resolve()
        if working_directory.parent.is_relative_to(_TEMP_DIRECTORY) and mounts.keys().isdisjoint(
            (working_directory, *working_directory.parents)
        ):
            mounts[working_directory] = ["--tmpfs"]
        return mounts

    def _find_protected_paths(self, other_paths: Iterable[Path] = ()) -> ProtectedPaths:
        paths = (*self._mounts, *other_paths)
        return ProtectedPaths(
            self._settings_file, self._state_directory, paths, self._writable_paths
        )

    def _add_mount(self, path: Path, *, is_writable: bool) -> Path:
        target = self._writable_paths.resolve_path(path, self._links)
        self._mounts[target] = is_writable
        return target

    def _is_stable(self, path: Path) -> bool:
        """Return whether `path` contains no symbolic link, and no process can add one."""
        return not self._writable_paths.is_writable(path.parent) and path.resolve() == path

    def _get_access(self, path: Path) -> bool | None:
        """Return whether the nearest mount that contains `path` is writable, or None."""
        mount = next((item for item in (path, *path.parents) if item in self._mounts), None)
        return None if mount is None else self._mounts[mount]

    def _is_uninherited(self, path: Path) -> bool:
        """Return whether no mount but / could provide `path`, and that one does not."""
        if any(parent in self._mounts for parent in path.parents[:-1]):
            return False
        return not path.parents or not _UNINHERITED_PATHS.isdisjoint((path, *path.parents))


def _validate_listed_path(key: str, path: Path, protected_paths: ProtectedPaths) -> None:
    if not path.exists():
        raise ConfigurationError(
            f"sandbox.{key} lists {path}, which does not exist. Create it, or remove it there."
        )
    if protected_paths.is_protected(path.resolve()):
        raise ConfigurationError(
            f"sandbox.{key} lists {path}, which is reserved for the secrets and settings of authz. "
            "Move the program's files to another directory."
        )


def _open_without_links(path: Path, cleanup: ExitStack) -> int | None:
    """Return a descriptor of `path`, or None if it is missing or contains a symbolic link."""
    with suppress(OSError):
        cleanup.callback(os.close, descriptor := os.open(path, os.O_PATH))
        if Path(f"/proc/self/fd/{descriptor}").readlink() == path:
            return descriptor
    log_event(logger, "process.path_skipped", logging.WARNING, path=str(path))
    return None


def _list_mounts(
    path: Path, is_writable: bool, protected_paths: ProtectedPaths
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each destination that exposes `path` without its protected files, with its option.

    A directory that contains a protected file is rebuilt from its other entries. A mount on top of
    the file would not suffice: the kernel removes it when the host replaces the file by a rename.
    """
    if protected_paths.is_protected(path):
        return
    if not protected_paths.has_protected_descendant(path):
        yield path, ["--bind-try" if is_writable else "--ro-bind-try", str(path)]
    elif path.resolve() == path and path.is_dir() and os.access(path, os.R_OK | os.X_OK):
        if path.parents:
            yield path, ["--tmpfs"]
        for entry in set(path.iterdir()) - _UNINHERITED_PATHS:
            if not entry.is_symlink():
                yield from _list_mounts(entry, is_writable, protected_paths)
            elif not protected_paths.is_protected(entry):
                yield entry, ["--symlink", str(entry.readlink())]
