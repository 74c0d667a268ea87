"""Finds a command's executable, and the files that it needs in a sandbox."""

import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from authz.errors import ConfigurationError
from authz.gateway.settings import UpstreamSettings
from authz.gateway.stdio.writable_paths import ServerEntry, WritablePaths

_SHIM_TIMEOUT = 10
_MAX_SHEBANG_BYTES = 512
_SCRIPT_SUFFIXES = {".js", ".mjs", ".cjs", ".ts", ".mts", ".py"}
_CODE_SUFFIXES = {*_SCRIPT_SUFFIXES, ".sh", ".rb", ".php", ".jar", ".dll", ".whl"}
_PROJECT_MARKERS = ("package.json", "pyproject.toml")
# These identify a virtual environment, a conda environment, and an installation of Node or Python.
_PREFIX_MARKERS = ("pyvenv.cfg", "conda-meta", "include/node", "lib/python3*/os.py")
# A prefix can also be a project directory or ~/.local, so its other entries are not exposed.
_PREFIX_ENTRIES = ("bin", "lib", "lib64", "libexec", "ssl", "pyvenv.cfg")
# A directory that follows one of these arguments contains code, not data.
_CODE_ARGUMENTS = {"node", "-m", "--directory", "--project", "--from", "--prefix"}


class WritableProgramError(ConfigurationError):
    """A sandboxed process can change a part of a server's program."""


@dataclass(frozen=True, slots=True)
class Program:
    """A resolved `command`. The paths are absolute, and can contain symbolic links."""

    arguments: tuple[str, ...]
    # The value of PATH, which finds the program's interpreter first.
    search_path: str
    read_paths: tuple[Path, ...]
    # The files and directories that the arguments name, except the program's code.
    data_paths: tuple[Path, ...]


def resolve_program(
    server: UpstreamSettings | ServerEntry, directory: Path, writable_paths: WritablePaths
) -> Program:
    """Resolve `server.command` as a shell in `directory` would, or raise `ConfigurationError`."""
    command, search_path = server.command, server.env.get("PATH")
    if not isinstance(search_path, str):
        search_path = os.environ.get("PATH", os.defpath)
    executables = [_find_executable(command[0], directory, search_path, writable_paths)]
    # A package manager's script may start with `#!/usr/bin/env node`, next to that interpreter.
    search_path = os.pathsep.join([search_path, str(executables[0].parent)])
    if interpreter_name := _read_interpreter_name(executables[0]):
        executables.append(
            _find_executable(interpreter_name, directory, search_path, writable_paths)
        )
    if executables[0].name in ("uv", "uvx"):
        # uvx runs uv, which would otherwise download an interpreter for each user.
        executables += [executables[0].resolve().with_name("uv"), Path(sys.executable).resolve()]
    read_paths = [path for file in executables for path in _list_program_paths(file, directory)]
    data_paths: list[Path] = []
    for previous_argument, argument in itertools.pairwise(command):
        if argument.startswith("-"):
            previous_argument, _, argument = argument.partition("=")
        path = directory / argument
        # Unlike the methods of Path, these functions accept an argument that is too long.
        if os.path.isfile(path):  # noqa: PTH113
            if writable_paths.resolve_path(path).suffix in _CODE_SUFFIXES:
                _require_read_only(path, writable_paths)
            if writable_paths.resolve_path(path).suffix in _SCRIPT_SUFFIXES:
                read_paths += _list_program_paths(path, directory)
            else:
                data_paths.append(path)
        elif argument.strip("/") and os.path.isdir(path):  # noqa: PTH112
            is_code = Path(previous_argument).name in _CODE_ARGUMENTS
            (read_paths if is_code else data_paths).append(path)
    for path in *read_paths, *(directory / entry for entry in search_path.split(os.pathsep)):
        _require_read_only(path, writable_paths)
    return Program(
        (str(executables[0]), *command[1:]),
        os.pathsep.join([*(str(file.parent) for file in reversed(executables)), search_path]),
        tuple(path for path in read_paths if path.exists()),
        tuple(data_paths),
    )


def _find_executable(
    name: str, directory: Path, search_path: str, writable_paths: WritablePaths
) -> Path:
    is_path = "/" in name
    expanded_name = os.path.expanduser(name)  # noqa: PTH111
    file = shutil.which(directory / expanded_name if is_path else name, path=search_path)
    if file is None and " " in name and not Path(expanded_name).is_absolute():
        raise ConfigurationError(
            f"the program in command starts with {name.partition(' ')[0]!r} and has a space. "
            "Give the program and each argument as separate strings."
        )
    if file is None:
        problem = "is not an executable file" if is_path else "is not in the gateway's PATH"
        raise ConfigurationError(
            f"command needs {name!r}, which {problem}. Install it, or specify its full path."
        )
    path = Path(file).absolute()
    _require_read_only(path, writable_paths)
    return _resolve_shim(path, directory) if path.parent.name == "shims" else path


def _require_read_only(path: Path, writable_paths: WritablePaths) -> None:
    if writable_paths.is_writable(target := writable_paths.resolve_path(path)):
        raise WritableProgramError(
            f"a command needs {path}, which is within a server's sandbox.write, so that one user's "
            "process could replace the code that other users run. Move the program, list a "
            "narrower path, or list the path in sandbox.read."
            + writable_paths.format_record_hint(target)
        )


def _resolve_shim(shim: Path, directory: Path) -> Path:
    """Return the executable that a version manager, such as pyenv, asdf or mise, selects."""
    root = shim.parent.parent
    manager_name = root.name.lstrip(".")
    manager = shutil.which(manager_name, path=root / "bin") or manager_name
    try:
        output = subprocess.check_output(  # noqa: S603
            [manager, "which", shim.name],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_SHIM_TIMEOUT,
        )
    except OSError, subprocess.SubprocessError:
        raise ConfigurationError(
            f"command needs {shim}, but `{manager_name} which {shim.name}` fails in {directory}. "
            "Specify the full path of the program instead of its shim."
        ) from None
    return Path(os.fsdecode(output.strip()))


def _read_interpreter_name(executable: Path) -> str | None:
    with suppress(OSError, IndexError), executable.open("rb") as stream:
        line = os.fsdecode(stream.readline(_MAX_SHEBANG_BYTES))
        if not line.startswith("#!"):
            return None
        words = line[2:].split()
        if Path(words[0]).name != "env":
            return words[0]
        return next((word for word in words[1:] if word[0] != "-" and "=" not in word), None)
    return None


def _list_program_paths(file: Path, settings_directory: Path) -> Iterator[Path]:
    """Yield `file`, and the installation or the project that contains it."""
    yield file
    target = file.resolve()
    for prefix in {file.parent.parent, target.parent.parent}:
        yield from _list_prefix_paths(prefix)
    if target.suffix in _SCRIPT_SUFFIXES or "node_modules" in target.parts:
        yield from _list_project_paths(target, settings_directory.resolve())


def _list_prefix_paths(prefix: Path) -> Iterator[Path]:
    if not any(any(prefix.glob(marker)) for marker in _PREFIX_MARKERS):
        return
    yield from (prefix / name for name in _PREFIX_ENTRIES)
    if (prefix / "conda-meta").exists():
        yield prefix / "share"
    if (prefix / "pyvenv.cfg").exists():
        interpreter = prefix / "bin/python"
        yield interpreter
        if (base_prefix := interpreter.resolve().parent.parent) != prefix.resolve():
            yield from _list_prefix_paths(base_prefix)
        # A path file lists the source directory of an editable install.
        for path_file in prefix.glob("lib/python3*/site-packages/*.pth"):
            lines = path_file.read_text(errors="replace").splitlines()
            yield from (Path(line) for line in lines if line.startswith("/"))


def _list_project_paths(script: Path, settings_directory: Path) -> Iterator[Path]:
    """Yield the files that `script` can import."""
    if script.suffix != ".py":
        for parent in script.parents:
            yield from (parent / "node_modules", parent / "package.json")
    if "node_modules" in script.parts:
        return
    # These directories contain much more than one program.
    home_directory = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111
    shared_paths = settings_directory, home_directory, Path("/tmp")  # noqa: S108
    parents = [
        parent
        for parent in script.parents
        if not any(path.is_relative_to(parent) for path in shared_paths)
    ]
    for parent in parents:
        if any((parent / marker).exists() for marker in _PROJECT_MARKERS):
            yield parent
            return
    yield from parents[:1] or script.parent.glob(f"*{script.suffix}")
