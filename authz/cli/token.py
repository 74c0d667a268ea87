"""The `authz token` command."""

import click

from authz.cli.context import get_cli_actor, open_cli_container


@click.command("token")
@click.option("--user", metavar="NAME", required=True, help="The user that the token acts for.")
@click.option("--resource", metavar="URL", help="The MCP server.  [default: the only one]")
@click.option(
    "--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope to include. Repeatable."
)
def print_token(user: str, resource: str | None, scopes: tuple[str, ...]) -> None:
    """Print an access token for manual testing. The audit log records its issuance."""
    container = open_cli_container()
    scope_names = " ".join(scopes).split()
    click.echo(
        container.development_token_issuer.issue_token(
            get_cli_actor(), container.user_queries.find_user(user), resource, scope_names
        )
    )
