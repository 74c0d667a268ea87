"""The page on which a user redeems a setup or password reset link."""

from flask import Blueprint, Response, request

from authz.errors import AuthzError, InvalidInputError
from authz.server.users.setup_links import SETUP_PATH, InvalidSetupLinkError
from authz.server.web.auth import LOGIN_PATH, get_auth
from authz.server.web.context import ACCOUNT_PATH, get_container
from authz.server.web.errors import PageError, render_error_page, render_form
from authz.server.web.views.login import build_login_response

blueprint = Blueprint("setup_link", __name__)


@blueprint.get(SETUP_PATH)
def show_setup_form() -> Response:
    return _render_setup_form()


@blueprint.post(SETUP_PATH)
def redeem_setup_link() -> Response:
    token, username = request.form.get("token", ""), request.form.get("username", "")
    try:
        login_context = get_auth().build_login_context(ACCOUNT_PATH)
        return build_login_response(
            get_container().setup_service.redeem_setup_link(
                token, username, parse_new_password(), login_context
            )
        )
    except AuthzError as error:
        return _render_setup_form(error)


@blueprint.errorhandler(InvalidSetupLinkError)
def _handle_invalid_link(error: InvalidSetupLinkError) -> Response:
    link = "Go to sign-in", request.script_root + LOGIN_PATH
    return render_error_page(PageError(410, "This link no longer works", str(error), link=link))


def parse_new_password() -> str:
    """Return the form's new password. Raise `InvalidInputError` if its confirmation differs."""
    password = request.form.get("password", "")
    if request.form.get("repeat", password) != password:
        raise InvalidInputError("The two passwords differ. Type them again.")
    return password


def _render_setup_form(error: AuthzError | None = None) -> Response:
    token = request.values.get("token", "")
    user = get_container().setup_service.get_setup_link_user(token)
    return render_form("setup_link.html", error, token=token, user=user)
