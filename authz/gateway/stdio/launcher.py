"""Creates a server's processes, inside or outside a sandbox. The methods block."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from authz.errors import ConfigurationError
from authz.gateway.settings import SandboxSettings, UpstreamSettings
from authz.gateway.stdio.bubblewrap import Streams, start_bubblewrap
from authz.gateway.stdio.environment import ChildEnvironment
from authz.gateway.stdio.homes import HomeDirectories
from authz.gateway.stdio.program import WritableProgramError, resolve_program
from authz.gateway.stdio.sandbox import Sandbox
from authz.gateway.stdio.writable_paths import WritablePaths

# The read ends when the gateway exits, even on SIGKILL. The script then kills its process group.
_WATCHDOG_COMMAND = "/bin/sh", "-c", "trap '' TERM; read line; kill -s KILL 0"


class ProcessGroup(NamedTuple):
    """A child process, and the ID of the process group that contains its descendants."""

    popen: subprocess.Popen[bytes]
    group_id: int | None

    def send_signal(self, signal_number: int) -> None:
        if self.group_id is not None:
            with suppress(OSError):
                os.killpg(self.group_id, signal_number)
        if signal_number == signal.SIGKILL:
            self.popen.kill()


class Launcher:
    """Starts `settings.command`. The constructor raises `ConfigurationError` if it cannot run."""

    def __init__(self, settings: UpstreamSettings) -> None:
        settings_file = Path(settings.settings_file).absolute()
        self._directory = settings_file.parent
        self.homes = HomeDirectories(settings.resource)
        writable_paths = WritablePaths(settings, self.homes.state_directory)
        program = resolve_program(settings, self._directory, writable_paths)
        if isinstance(settings.sandbox, SandboxSettings) and settings.sandbox.write:
            _validate_other_programs(self._directory, writable_paths)
        self._arguments = program.arguments
        self.environment = ChildEnvironment(settings, program.search_path)
        self.sandbox = None
        if settings.sandbox is not False:
            self.sandbox = Sandbox(
                SandboxSettings() if settings.sandbox is True else settings.sandbox,
                program,
                self.environment.certificate_paths,
                settings_file,
                self.homes.state_directory,
                writable_paths,
            )

    @contextmanager
    def run_process(
        self, home_directory: Path, extra_variables: Mapping[str, str], streams: Streams
    ) -> Iterator[ProcessGroup]:
        """Start a process, and kill it and its descendants at exit. Raise `OSError` on failure.

        The kernel kills a sandbox when the calling thread ends.
        """
        variables = self.environment.build_variables(home_directory, extra_variables)
        # bwrap would read the text after a NUL character as an option.
        if any("\0" in name + value for name, value in variables.items()):
            raise OSError("an environment variable contains a NUL character")
        with ExitStack() as cleanup:
            if self.sandbox is None:
                group = self._start_without_sandbox(variables, streams, cleanup)
            else:
                executable, limit = self.sandbox.executable, self.sandbox.max_memory_bytes
                with self.sandbox.open_options(home_directory, variables) as options:
                    # The init process leads the group. Its exit ends every process in the sandbox.
                    group = ProcessGroup(
                        *start_bubblewrap(
                            executable, options, self._arguments, streams, limit, cleanup
                        )
                    )
            # A process that traces a sandbox's init process can undo --die-with-parent.
            cleanup.callback(group.send_signal, signal.SIGKILL)
            yield group

    def _start_without_sandbox(
        self, variables: dict[str, str], streams: Streams, cleanup: ExitStack
    ) -> ProcessGroup:
        watchdog = subprocess.Popen(  # noqa: S603
            _WATCHDOG_COMMAND, stdin=subprocess.PIPE, env={}, process_group=0
        )
        cleanup.enter_context(watchdog)
        popen = subprocess.Popen(  # noqa: S603
            self._arguments,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd=self._directory,
            env=variables,
            process_group=watchdog.pid,
        )
        cleanup.enter_context(popen)
        return ProcessGroup(popen, watchdog.pid)


def _validate_other_programs(directory: Path, writable_paths: WritablePaths) -> None:
    """Raise if a server's program is writable. A reload keeps an unchanged server's launcher."""
    for server in writable_paths.servers:
        try:
            if server.command:
                resolve_program(server, directory, writable_paths)
        except WritableProgramError:
            raise
        except ConfigurationError:
            continue  # That server's own launcher reports the error.
