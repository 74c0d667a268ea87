"""The `authz init` command."""

import os

import click

from authz.cli.context import get_config_path
from authz.cli.output import print_line
from authz.errors import ConflictError, translate_value_error
from authz.protocol.urls import canonicalize_resource_url, validate_issuer
from authz.server.maintenance.installation import initialize_installation
from authz.server.settings.loading import DEFAULT_SETTINGS_PATH
from authz.server.settings.model import DEFAULT_ISSUER, DEFAULT_RESOURCE_URL


@click.command("init")
@click.option(
    "--issuer", metavar="URL", help=f"This server's public URL.  [default: {DEFAULT_ISSUER}]"
)
@click.option(
    "--resource", metavar="URL", help=f"The MCP server's URL.  [default: {DEFAULT_RESOURCE_URL}]"
)
def create_installation(issuer: str | None, resource: str | None) -> None:
    """Write authz.toml and create keys/, metadata/ and data/. Nothing is overwritten."""
    config_path = get_config_path() or DEFAULT_SETTINGS_PATH
    if config_path.exists() and (issuer or resource):
        raise ConflictError(
            f"{config_path} already exists. Edit it to change the issuer or resource."
        )
    with translate_value_error("--issuer"):
        issuer = validate_issuer(issuer or os.environ.get("AUTHZ_ISSUER") or DEFAULT_ISSUER)
    with translate_value_error("--resource"):
        resource = canonicalize_resource_url(resource or DEFAULT_RESOURCE_URL)
    created_paths = initialize_installation(config_path, issuer, resource)
    for path in created_paths:
        print_line(f"Created {os.path.relpath(path)}")
    print_line(
        "Next: authz serve" if created_paths else "All files already exist. Nothing was changed."
    )
