"""A FastAPI application with its own login, an embedded authorization server and an MCP server.

cd examples/embedded_fastapi
uvicorn app:server    # prints alice's password. Connect a client to http://127.0.0.1:8000/mcp
"""

import secrets
import time
from typing import Annotated
from urllib.parse import urlencode

from fastapi import FastAPI, Form, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from mcp.server.mcpserver import MCPServer
from starlette.middleware.sessions import SessionMiddleware

from authz.embed import SignIn, User, embed_asgi
from authz.guard import Guard, caller

# An in-memory substitute for the application's user table. A username is never reassigned,
# so it can be the user ID.
ACCOUNTS = {"alice": {"password": secrets.token_urlsafe(9), "tenant": "acme"}}
print(f"Sign in as alice with the password {ACCOUNTS['alice']['password']}")

LOGIN_PAGE = """<!doctype html><title>Sign in</title><p>{message}</p>
<form method="post">
  <input type="hidden" name="csrf_token" value="{csrf_token}">
  <label>Username <input name="username"></label>
  <label>Password <input name="password" type="password"></label>
  <button>Sign in</button>
</form>"""

mcp = MCPServer("Team tools")


@mcp.tool()
def whoami() -> str:
    """Return your username and tenant."""
    return f"{caller().username} of {caller().claims['tenant']}"


app = FastAPI(lifespan=lambda app: mcp.session_manager.run())
app.add_middleware(SessionMiddleware, secret_key=secrets.token_hex())


@app.get("/login")
def show_login_page(request: Request) -> Response:
    return render_login_page(request, "Sign in to continue.")


@app.post("/login")
def log_in_user(
    request: Request,
    username: Annotated[str, Form()],
    password: Annotated[str, Form()],
    csrf_token: Annotated[str, Form()],
    return_url: Annotated[str, Query(alias="next")] = "",
) -> Response:
    account = ACCOUNTS.get(username)
    if (
        account is None
        or csrf_token != request.session.get("csrf_token")
        or not secrets.compare_digest(account["password"].encode(), password.encode())
    ):
        return render_login_page(request, "The username or password is incorrect.")
    request.session.update(username=username, signed_in_at=time.time())
    is_own_url = return_url.startswith(str(request.base_url))
    return RedirectResponse(return_url if is_own_url else "/oauth/account", 303)


def render_login_page(request: Request, message: str) -> Response:
    csrf_token = request.session.setdefault("csrf_token", secrets.token_hex())
    return HTMLResponse(LOGIN_PAGE.format(message=message, csrf_token=csrf_token))


class Accounts:
    """The callbacks through which the server reads the application's sessions and users."""

    async def signed_in(self, request: Request) -> SignIn | None:
        username = request.session.get("username")
        return SignIn(username, request.session["signed_in_at"]) if username else None

    async def find(self, user_id: str) -> User | None:
        account = ACCOUNTS.get(user_id)
        return User(user_id, user_id, claims={"tenant": account["tenant"]}) if account else None

    async def sign_in_url(self, return_url: str, force_reauthentication: bool) -> str:
        # The login page always requires the password, which satisfies `force_reauthentication`.
        return "/login?" + urlencode({"next": return_url})


server = embed_asgi(app, Accounts(), "authz.toml")
guard = Guard(server.issuer, server.issuer.removesuffix("/oauth") + "/mcp", only=["/mcp"])
app.mount("/", guard.create_app(mcp))
