"""The `authz servers add` command."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from authz.cli.context import get_cli_actor, open_cli_container
from authz.cli.gateway import warn_about_reachable_upstreams
from authz.cli.output import json_option, print_json, print_line, print_warning
from authz.cli.server_description import describe_server, read_inventory
from authz.cli.server_lookup import find_server, get_config_paths
from authz.errors import InvalidInputError, ServiceUnavailableError
from authz.gateway.settings import GatewaySettings, UpstreamSettings
from authz.gateway.status_file import StatusFile
from authz.gateway.stdio.homes import HomeDirectories
from authz.gateway.stdio.launcher import Launcher

if TYPE_CHECKING:
    from authz.gateway.inspection import ServerInspection

_PATH_TYPE = click.Path(exists=True, path_type=Path)
_COMMAND_OPTIONS = ("connection_env", "read", "write", "no_network", "no_sandbox", "shared")
_URL_OPTIONS = ("upstream_token_env", "upstream_token_header")


@click.command("add", options_metavar="[OPTIONS]")
@click.argument("name")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--url", metavar="URL", help="The Streamable HTTP URL, in place of COMMAND.")
@click.option(
    "--env",
    "variables",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A variable, stored under keys/. VALUE defaults to its value in this shell. Repeatable.",
)
@click.option("--group", "groups", multiple=True, help="Allow only this group. Repeatable.")
@click.option("--connection", metavar="NAME", help="Give the server each user's credential.")
@click.option("--connection-env", metavar="NAME", help="The variable for that credential.")
@click.option(
    "--token",
    envvar="AUTHZ_CONNECTION_TOKEN",
    help="Your credential, to list a connection's tools.",
)
@click.option("--upstream-token-env", metavar="NAME", help="The variable with the URL's token.")
@click.option("--upstream-token-header", metavar="NAME", help="[default: Authorization]")
@click.option("--read", type=_PATH_TYPE, multiple=True, help="A read-only path. Repeatable.")
@click.option("--write", type=_PATH_TYPE, multiple=True, help="A writable path. Repeatable.")
@click.option("--no-network", is_flag=True, help="Deny COMMAND the network.")
@click.option("--no-sandbox", is_flag=True, help="Let COMMAND read all that the gateway can.")
@click.option("--shared", is_flag=True, help="Run one process for all users.")
@click.option("--no-tool-lock", is_flag=True, help="Accept changed tools without approval.")
@json_option
def add_mcp_server(
    name: str,
    variables: tuple[str, ...],
    groups: tuple[str, ...],
    token: str | None,
    no_tool_lock: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Put a stdio or HTTP server behind the gateway, and add it to the endpoint /all.

    The command connects to the server, and then writes its resource, gateway entry, policy, tool
    lock and credentials. A directory argument of COMMAND implies --write, unless --read names it.
    """
    from authz.provisioning.activation import wait_for_activation
    from authz.provisioning.adding import ServerRequest, add_server, inspect_new_server

    paths, backend = get_config_paths(), _build_backend(options, variables)
    token_variable = options["upstream_token_env"]
    if token_variable and not variables:
        variables = (token_variable,)
    secrets = _parse_variables(variables)
    if directories := _list_directory_arguments(backend, secrets, paths.gateway_file):
        backend = _build_backend(options | {"write": (*options["write"], *directories)}, variables)
    request = ServerRequest(
        name=name,
        backend=backend,
        secrets=secrets,
        groups=groups,
        has_tool_lock=not no_tool_lock,
    )
    click.echo("Connecting to the MCP server...", err=True)
    inspection = inspect_new_server(paths, request, token if options["connection"] else None)
    add_server(paths, request, inspection, get_cli_actor(), open_cli_container)
    settings, server = find_server(name)
    if "?" in server.upstream:
        print_warning(f"The URL's query is stored in {paths.gateway_file}. It must not be secret.")
    warn_about_reachable_upstreams(settings, server)
    if not as_json:
        _print_summary(settings, server, inspection)
    try:
        is_running = wait_for_activation(
            paths.gateway_file, settings, server.resource, is_served=True
        )
    except ServiceUnavailableError as error:
        raise ServiceUnavailableError(
            f"{name} was added, but is not served yet. {error}\n"
            f"Fix the cause, or run: authz servers remove {name}"
        ) from None
    if as_json:
        status = StatusFile(paths.gateway_file).read_running_status()
        print_json(describe_server(settings, server, status, read_inventory()))
    elif is_running:
        print_line("The gateway serves it now.")
    else:
        print_line("The gateway is not running. Start it with: authz serve --with-gateway")


def _build_backend(options: dict[str, Any], variables: Sequence[str]) -> dict[str, Any]:
    """Return the keys of the `[[servers]]` table. `command` or `upstream` is the last one."""
    command, url = options["command"], options["url"]
    if bool(command) == bool(url):
        raise click.UsageError("Specify either --url URL or -- COMMAND...")
    for key in _URL_OPTIONS if command else _COMMAND_OPTIONS:
        if options[key]:
            required = "--url" if command else "a COMMAND"
            raise click.UsageError(f"--{key.replace('_', '-')} requires {required}.")
    if url and variables and not options["upstream_token_env"]:
        raise click.UsageError("With --url, --env only supplies the token of --upstream-token-env.")
    if command and bool(options["connection"]) != bool(options["connection_env"]):
        raise click.UsageError(
            "With a COMMAND, use --connection together with --connection-env, the variable in "
            "which the program expects the user's credential."
        )
    sandbox: dict[str, object] = {
        key: [str(path.absolute()) for path in options[key]]
        for key in ("read", "write")
        if options[key]
    }
    if options["no_network"]:
        sandbox["network"] = False
    if sandbox and options["no_sandbox"]:
        raise click.UsageError("--no-sandbox excludes --read, --write and --no-network.")
    values = {key: options[key] for key in ("connection", "connection_env", *_URL_OPTIONS)}
    values["isolation"] = "shared" if options["shared"] else None
    values["sandbox"] = False if options["no_sandbox"] else sandbox or None
    values |= {"command": list(command)} if command else {"upstream": url}
    return {key: value for key, value in values.items() if value is not None}


def _list_directory_arguments(
    backend: dict[str, Any], variables: dict[str, str], gateway_file: Path
) -> list[Path]:
    """Return the command's directory arguments that `sandbox.write` needs to list."""
    if "command" not in backend:
        return []
    table: dict[str, Any] = {key: backend[key] for key in ("command", "sandbox") if key in backend}
    table |= {"resource": "", "env": variables, "settings_file": str(gateway_file)}
    sandbox = Launcher(msgspec.convert(table, UpstreamSettings)).sandbox
    return sandbox.unlisted_directories if sandbox else []


def _parse_variables(variables: Sequence[str]) -> dict[str, str]:
    values = {}
    for variable in variables:
        name, separator, value = variable.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            # The message omits the argument, which may be a secret.
            raise InvalidInputError("A variable's name must have only letters, digits and _.")
        if not separator and name not in os.environ:
            raise InvalidInputError(
                f"The variable {name} is not set. Export it, or pass --env {name}=VALUE."
            )
        values[name] = value if separator else os.environ[name]
    return values


def _print_summary(
    settings: GatewaySettings, server: UpstreamSettings, inspection: ServerInspection | None
) -> None:
    if inspection:
        count = len(inspection.tools)
        details = f"{count} tool{'s' * (count != 1)}, MCP {inspection.revision}"
    else:
        details = "its tools are listed only for a connected user"
    print_line(f"Added {server.name} ({details}).")
    rows = [
        ("Endpoint", f"{entry.resource} (tools start with {server.name}_)")
        for entry in settings.virtual_servers
        if server.name in entry.servers
    ]
    rows += [("Alone at", server.resource), ("Policy", f"{server.policy} (review it)")]
    if server.tool_lock:
        note = (
            "" if inspection else f" (empty: connect, then run `authz servers diff {server.name}`)"
        )
        rows.append(("Tool lock", server.tool_lock + note))
    if server.env_file:
        rows.append(("Variables", f"{', '.join(server.env)} in {server.env_file}"))
    if server.command:
        owner = "one for each user" if server.isolation == "user" else "one for all users"
        rows.append(
            ("Processes", f"{owner}, with homes in {HomeDirectories(server.resource).parent}")
        )
        rows += [("Sandbox", text) for text in _describe_sandbox(server)]
    for label, text in rows:
        print_line(f"  {label:<10} {text}")


def _describe_sandbox(server: UpstreamSettings) -> list[str]:
    if (sandbox := Launcher(server).sandbox) is None:
        return ["none: the program can read every file that the gateway can, including keys/"]
    return [
        f"sees its program and its home; network {'allowed' if sandbox.has_network else 'denied'}",
        *(
            f"{path}: {'read and write' if is_writable else 'read only'}, for all users"
            for path, is_writable in sandbox.granted_paths.items()
        ),
    ]
