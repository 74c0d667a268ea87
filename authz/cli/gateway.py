"""The `authz gateway` command."""

import os
import shlex
import signal
from pathlib import Path

import click
from msgspec.structs import replace

from authz.cli.context import get_config_path
from authz.cli.output import print_line, print_warning
from authz.common.environment import read_environment_secret
from authz.common.files import read_toml
from authz.gateway.keys import GATEWAY_KEY_ENV_VAR
from authz.gateway.settings import (
    DEFAULT_SETTINGS_PATH,
    GatewaySettings,
    UpstreamSettings,
    VirtualServerSettings,
    load_gateway_settings,
    read_metrics_token,
)
from authz.gateway.status_file import StatusFile
from authz.http.listener import ListenAddress, resolve_listen_host
from authz.protocol.urls import is_loopback
from authz.supervisor.metrics_directory import create_metrics_directory
from authz.supervisor.signals import defer_signals

_SERVER_CONFIG_PATH = Path("authz.toml")
_UPSTREAM_TOKEN_ENV_VAR = "AUTHZ_UPSTREAM_TOKEN"
_MISSING_OPTIONS_MESSAGE = "--issuer, --resource and --upstream must be specified together."


@click.command("gateway")
@click.option("--issuer", metavar="URL", help="[default: AUTHZ_ISSUER, or issuer in authz.toml]")
@click.option("--resource", metavar="URL", help="The MCP server's public URL.")
@click.option("--upstream", metavar="URL", help="The URL that requests are forwarded to.")
@click.option("--connection", metavar="NAME", help="Send each user's credential to the upstream.")
@click.option("--policy", metavar="FILE", help="The policy file, reloaded when it changes.")
@click.option(
    "--origin",
    "origins",
    metavar="ORIGIN",
    multiple=True,
    help="A web origin to allow. Repeatable.",
)
@click.option(
    "--pass-query", metavar="NAME", multiple=True, help="A query parameter to forward. Repeatable."
)
@click.option("--metadata-url", metavar="URL", help="The resource metadata's URL behind a proxy.")
@click.option("--internal-url", metavar="URL", help="The issuer's URL on an internal network.")
@click.option("--no-report-activity", is_flag=True, help="Do not report calls to the activity log.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="[default: the port of a loopback resource, or 8000]",
)
@click.option("--workers", type=click.IntRange(1), help="Worker processes.  [default: 1]")
# `authz serve --with-gateway` passes its process ID, and prints the banner.
@click.option("--parent-pid", type=int, hidden=True)
@defer_signals(signal.SIGTERM, signal.SIGHUP)
def run_gateway(
    resource: str | None,
    upstream: str | None,
    connection: str | None,
    policy: str | None,
    origins: tuple[str, ...],
    pass_query: tuple[str, ...],
    metadata_url: str | None,
    no_report_activity: bool,
    parent_pid: int | None,
    **overrides: str | int | None,
) -> None:
    """Guard MCP servers in any language, as a reverse proxy.

    Configure one server with --issuer, --resource and --upstream, or any number in gateway.toml.
    Use --config to select another file.
    """
    from authz.gateway.app import Gateway
    from authz.gateway.reloading import ConfigReloader
    from authz.gateway.server import serve_gateway

    explicit_options = {name: value for name, value in overrides.items() if value is not None}
    settings_file = None
    if all(value is None for value in (resource, upstream, connection, policy, metadata_url)):
        settings_file = _find_settings_file()

    def apply_common_options[S: (UpstreamSettings, VirtualServerSettings)](server: S) -> S:
        return replace(
            server,
            origins=server.origins + origins,
            report_activity=server.report_activity and not no_report_activity,
        )

    def load_settings() -> GatewaySettings:
        if settings_file:
            settings = load_gateway_settings(settings_file, **explicit_options)
        else:
            settings = _build_settings_from_options(
                str(explicit_options.get("issuer", "")), resource, upstream, connection, policy
            )
            settings = replace(settings, **explicit_options)
        servers = tuple(
            replace(
                apply_common_options(server),
                pass_query=server.pass_query + pass_query,
                metadata_url=metadata_url or server.metadata_url,
            )
            for server in settings.servers
        )
        virtual_servers = tuple(map(apply_common_options, settings.virtual_servers))
        return replace(settings, servers=servers, virtual_servers=virtual_servers)

    settings = load_settings()
    if metrics_token := read_metrics_token():
        # The directory also keeps the counts of a single worker when that worker is replaced.
        metrics_directory = create_metrics_directory(settings.workers, is_required=True)
        click.get_current_context().with_resource(metrics_directory)
    app = Gateway(settings, settings_file.parent if settings_file else Path(), metrics_token)
    address = ListenAddress(resolve_listen_host(settings.host), settings.listen_port)
    address.require_port_available()

    def print_banner() -> None:
        if parent_pid is None:
            print_gateway_banner(settings, address)
        if key_path := app.key_source.key_path:
            print_line(
                f"The gateway's key is in {key_path}. "
                f"Replicas on other hosts need its value in {GATEWAY_KEY_ENV_VAR}."
            )

    reloader = ConfigReloader(app, settings_file, load_settings)
    status_file = StatusFile(settings_file) if settings_file else None
    serve_gateway(app, reloader, address, status_file, print_banner, parent_pid)


def print_gateway_banner(settings: GatewaySettings, address: ListenAddress) -> None:
    print_line(f"The gateway listens on {address}.")
    for server in settings.servers:
        policy_label = server.policy or "no policy: any valid token has full access"
        print_line(f"  {server.resource} -> {format_backend(server)} ({policy_label})")
    for virtual_server in settings.virtual_servers:
        print_line(f"  {virtual_server.resource} -> {', '.join(virtual_server.servers)}")
    warn_about_reachable_upstreams(settings)
    if not settings.servers:
        print_line("It has no MCP servers. Add one from another terminal:")
        print_line()
        print_line("    authz servers add NAME -- COMMAND...")
        print_line("    authz servers add NAME --url URL")


def warn_about_reachable_upstreams(
    settings: GatewaySettings, added: UpstreamSettings | None = None
) -> None:
    """Name each local upstream that a process can call without passing its guard.

    With `added`, name only those that the addition of that server has exposed.
    """
    commands = [
        server
        for server in settings.servers
        if server.command and (isinstance(server.sandbox, bool) or server.sandbox.network)
    ]
    for server in settings.servers:
        is_open = server.upstream and not (server.upstream_token_env or server.connection)
        if (
            is_open
            and is_loopback(server.upstream)
            and commands
            and added in (None, server, *commands)
        ):
            print_warning(
                f"The stdio servers can call {server.name or server.resource} directly, as any "
                "user, because it is on this host and has no token. Make it require one, and set "
                "upstream_token_env (--upstream-token-env)."
            )


def format_backend(server: UpstreamSettings) -> str:
    """Return the command of `server`, or its URL without the query, which may have a secret."""
    return shlex.join(server.command) or server.upstream_url.partition("?")[0]


def _find_settings_file() -> Path:
    """Return the path from --config or AUTHZ_CONFIG, with gateway.toml as the fallback.

    A path to the authorization server's settings file is ignored. Raise `click.UsageError` if the
    fallback file does not exist.
    """
    file = get_config_path()
    if file is not None and not is_server_config(file):
        return file
    if not DEFAULT_SETTINGS_PATH.exists():
        raise click.UsageError(
            "Specify --issuer, --resource and --upstream, or create gateway.toml."
        )
    return DEFAULT_SETTINGS_PATH


def _build_settings_from_options(
    issuer: str,
    resource: str | None,
    upstream: str | None,
    connection: str | None,
    policy: str | None,
) -> GatewaySettings:
    """Build the settings for a single MCP server from the command-line options."""
    if not resource or not upstream:
        raise click.UsageError(_MISSING_OPTIONS_MESSAGE)
    config_option = click.get_current_context().meta.get("authz.config")
    if config_option and not is_server_config(config_option):
        raise click.UsageError(
            "Specify the servers either in the --config file or with options, not both."
        )
    issuer = (
        issuer
        or os.environ.get("AUTHZ_ISSUER")
        or _read_issuer(get_config_path() or _SERVER_CONFIG_PATH)
    )
    token_env_var = (
        _UPSTREAM_TOKEN_ENV_VAR if read_environment_secret(_UPSTREAM_TOKEN_ENV_VAR) else None
    )
    server = UpstreamSettings(
        resource=resource,
        upstream=upstream,
        connection=connection,
        policy=policy,
        upstream_token_env=token_env_var,
    )
    return GatewaySettings(issuer=issuer, servers=(server,))


def is_server_config(file: Path) -> bool:
    """Return whether `file` configures the authorization server rather than the gateway.

    In a shell that runs both the server and the gateway, --config or AUTHZ_CONFIG may refer to
    the server's settings file.
    """
    table = read_toml(file)
    return "servers" not in table and (
        file.name == _SERVER_CONFIG_PATH.name or "resources" in table
    )


def _read_issuer(file: Path) -> str:
    issuer = read_toml(file).get("issuer") if file.exists() else None
    if not isinstance(issuer, str):
        raise click.UsageError(_MISSING_OPTIONS_MESSAGE)
    return issuer
