"""The `authz migrate` command."""

import time

import click

from authz.cli import restore_report
from authz.cli.context import get_cli_actor, load_cli_settings, open_cli_container
from authz.cli.output import json_option, print_json, print_line
from authz.errors import translate_value_error
from authz.server.maintenance.installation import read_schema_version
from authz.server.maintenance.migrate import change_issuer, copy_database
from authz.server.settings.model import normalize_database_url


@click.command("migrate")
@click.option(
    "--to",
    "target_database",
    metavar="DATABASE",
    help="Copy all data to this empty database. Stop the server first.",
)
@click.option(
    "--new-issuer",
    is_flag=True,
    help="Bind the database to the issuer in the settings. Signs all users out.",
)
@json_option
def migrate_database(target_database: str | None, new_issuer: bool, as_json: bool) -> None:
    """Upgrade the database, or move to another database or issuer."""
    if target_database is not None and new_issuer:
        raise click.UsageError("--to cannot be combined with --new-issuer.")
    if target_database is not None:
        _copy_to_database(target_database, as_json)
    elif new_issuer:
        _migrate_issuer(as_json)
    else:
        schema_version = read_schema_version(open_cli_container().db)
        if as_json:
            print_json({"schema": schema_version})
        else:
            print_line(f"The database is up to date, at schema version {schema_version}.")


def _copy_to_database(target_database: str, as_json: bool) -> None:
    with translate_value_error("--to"):
        url = normalize_database_url(target_database)
    row_count = copy_database(load_cli_settings(), url, get_cli_actor(), time.time)
    if as_json:
        print_json({"rows": row_count})
    else:
        print_line(f"Copied {row_count} rows. All sessions stay valid.")
        print_line("Set `database` to the new database, keep the master key, and restart authz.")
        print_line("authz now rejects the old database, which would lack later revocations.")


def _migrate_issuer(as_json: bool) -> None:
    settings = load_cli_settings()
    previous_issuer, deleted_row_counts = change_issuer(settings, get_cli_actor(), time.time)
    clients = [
        client
        for client in restore_report.list_privileged_clients(open_cli_container())
        if client["secret"]
    ]
    if as_json:
        print_json(
            {
                "old": previous_issuer,
                "issuer": settings.issuer,
                "ended": deleted_row_counts,
                "clients": clients,
            }
        )
        return
    print_line(f"Changed the issuer from {previous_issuer} to {settings.issuer}.")
    restore_report.print_revocation_summary(deleted_row_counts)
    print_line("Passkeys stay valid only if the issuer's hostname is unchanged.")
    print_line("Restart authz, and configure each guard with the new issuer.")
    heading = "These clients need a new secret. Run `authz clients rotate-secret ID` for each:"
    restore_report.print_review_section(heading, clients, ("id", "name"), "authz clients list")
