"""A Flask application that embeds the authorization server for its existing users.

    python examples/embedded/app.py                                        # prints two passwords
    python examples/notes/server.py --issuer http://127.0.0.1:5000/oauth   # in another terminal

The code above `MemberDirectory` is an ordinary Flask application that does not depend on authz.
"""

import argparse
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from flask import Flask, redirect, render_template_string, request, session, url_for
from flask.typing import ResponseReturnValue

from authz.embed import SignIn, User, embed

app = Flask(__name__)
app.config.update(SECRET_KEY=secrets.token_hex(), SESSION_COOKIE_SAMESITE="Lax")


@dataclass
class Member:
    login: str
    roles: list[str]
    password: str = field(default_factory=lambda: secrets.token_urlsafe(9))


# An in-memory substitute for the application's user table.
MEMBERS = {"1": Member("alice", ["editors"]), "2": Member("bob", [])}

LOGIN_TEMPLATE = """<!doctype html><title>Sign in to the club</title>
<form method="post">
  <input type="hidden" name="token" value="{{ session.token }}">
  {% if request.method == "POST" %}<p>The username or password is incorrect.</p>{% endif %}
  <label>Username <input name="username"></label>
  <label>Password <input name="password" type="password"></label>
  <button>Sign in</button>
</form>"""
HOME_TEMPLATE = """<!doctype html><title>The club</title>
<p>Hello, {{ member.login }}. <a href="/oauth/account">Your connected applications</a></p>"""


@app.get("/")
def show_home_page() -> ResponseReturnValue:
    member = MEMBERS.get(session.get("member", ""))
    return (
        render_template_string(HOME_TEMPLATE, member=member)
        if member
        else redirect(url_for("handle_login"))
    )


@app.route("/login", methods=["GET", "POST"])
def handle_login() -> ResponseReturnValue:
    form, csrf_token = request.form, session.setdefault("token", secrets.token_hex())
    for member_id, member in MEMBERS.items():
        is_password_valid = secrets.compare_digest(
            member.password.encode(), form.get("password", "").encode()
        )
        if is_password_valid and (form.get("username"), form.get("token")) == (
            member.login,
            csrf_token,
        ):
            session.update(member=member_id, signed_in_at=time.time())
            return_url = request.args.get("next", "")
            return redirect(return_url if return_url.startswith(request.host_url) else "/")
    return render_template_string(LOGIN_TEMPLATE)


class MemberDirectory:
    """Implements `authz.embed.People`, through which the server reads the application's users."""

    def signed_in(self) -> SignIn | None:
        return SignIn(session["member"], session["signed_in_at"]) if "member" in session else None

    def find(self, user_id: str) -> User | None:
        member = MEMBERS.get(user_id)
        return User(user_id, member.login, groups=member.roles) if member else None

    def sign_in_url(self, return_url: str, force_reauthentication: bool) -> str:
        # The login page always requires the password, which satisfies `force_reauthentication`.
        return url_for("handle_login", next=return_url)


def main() -> None:
    parser = argparse.ArgumentParser(description="A Flask application that embeds authz.")
    parser.add_argument("--config", default=Path(__file__).with_name("authz.toml"))
    server = embed(app, MemberDirectory(), parser.parse_args().config)
    app.wsgi_app = server  # type: ignore[method-assign]
    for member in MEMBERS.values():
        print(f"Sign in as {member.login} with the password {member.password}")
    app.run(port=urlsplit(server.issuer).port)


if __name__ == "__main__":
    main()
