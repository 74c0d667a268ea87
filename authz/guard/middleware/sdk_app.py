"""Creates the ASGI application of an MCP SDK or FastMCP server for a guard's resource."""

from typing import Any

from authz.errors import ConfigurationError
from authz.guard.middleware.asgi_scope import AsgiScope
from authz.guard.middleware.asgi_stream import Receive, Send
from authz.guard.pipeline.discovery.locations import SERVER_CARD_SUFFIX
from authz.guard.pipeline.paths import PathRouter, RouteKind


class PathAliasMiddleware:
    """Passes the other spellings of the resource's path to `app` as that path.

    An alias never replaces a route of `app`, and never applies to an unguarded path.
    """

    def __init__(self, app: Any, path_router: PathRouter) -> None:
        self.app = app
        locations = path_router.locations
        full_path = locations.path_suffixes[0]
        aliases = dict.fromkeys(locations.endpoint_paths, full_path or "/") | {
            suffix + SERVER_CARD_SUFFIX: full_path + SERVER_CARD_SUFFIX
            for suffix in locations.path_suffixes
        }
        route_paths = {getattr(route, "path", None) for route in app.routes}
        aliases = {
            alias: path
            for alias, path in aliases.items()
            if alias == path or alias not in route_paths
        }
        self._dependencies = app, aliases, path_router

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "app"), name)

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        app, aliases, path_router = self._dependencies
        path, mount_path = scope.get("path", ""), scope.get("root_path", "")
        route_path = aliases.get(path, path)
        if (route_path != path or (mount_path and path in aliases)) and (
            path_router.classify_path(path, mount_path) is not RouteKind.UNGUARDED
        ):
            scope = {**scope, "path": route_path, "root_path": ""}
        await app(scope, receive, send)


def create_sdk_app(
    server: Any, path_router: PathRouter, max_body: int, options: dict[str, Any]
) -> PathAliasMiddleware:
    """Return the unguarded application of `server`. `options` override the derived arguments."""
    path = path_router.locations.path_suffixes[0] or "/"
    for name in options.keys() & {"path", "streamable_http_path"}:
        raise ConfigurationError(
            f"{name} is {options[name]!r}, but create_app takes the path from resource. "
            f"Remove {name}."
        )
    options = {"max_request_body_size": max_body} | options
    # The guard prevents DNS rebinding by validating Origin and the access token. The server's own
    # checks would reject allowed origins, and the Host header of a proxy.
    if hasattr(server, "http_app"):
        app = server.http_app(path=path, **{"host_origin_protection": False} | options)
    elif hasattr(server, "streamable_http_app"):
        from mcp.server.transport_security import TransportSecuritySettings

        security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        app = server.streamable_http_app(
            streamable_http_path=path, **{"transport_security": security} | options
        )
    else:
        raise ConfigurationError(
            f"server must be an MCP SDK or FastMCP server, not {type(server).__name__}. "
            "Wrap an application with guard.asgi or guard.wsgi."
        )
    return PathAliasMiddleware(app, path_router)
