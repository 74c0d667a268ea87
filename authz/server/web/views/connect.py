"""The page behind a connect URL, and the callback from a connection's provider."""

from collections.abc import Iterator
from contextlib import contextmanager

from flask import Blueprint, Response, request

from authz.errors import AuthzError, InvalidInputError
from authz.server.connections.agreements import get_connect_path
from authz.server.connections.authorization import AuthorizationFailedError, get_agreement_id
from authz.server.connections.provider import get_callback_path
from authz.server.connections.requests import ConnectRequest, OtherUserError
from authz.server.connections.store import RequestWithdrawnError
from authz.server.web.auth import get_auth
from authz.server.web.context import (
    ACCOUNT_PATH,
    get_current_path,
    redirect_to_path,
    redirect_to_url,
)
from authz.server.web.errors import PageError, render_form
from authz.server.web.security import get_browser_id
from authz.server.web.services import get_authorization_flow, get_connect_requests

# The HTTP status and the message for each `AuthorizationFailedError.reason`.
_FAILURE_PAGES = {
    "expired": (
        400,
        "This attempt timed out, has already ended, or was started in another browser. "
        "Try again, and stay in one browser.",
    ),
    "access_denied": (
        403,
        "You cancelled at {label}, or {label} did not allow the access. Try again, or close this "
        "page if you do not want to connect.",
    ),
    "refused": (
        400,
        "{label} refused the request. Try again. If this keeps happening, tell an administrator.",
    ),
    "invalid_response": (
        400,
        "The response was incomplete, or did not come from {label}. Try again. If this keeps "
        "happening, tell an administrator.",
    ),
    "invalid_grant": (
        400,
        "{label} did not accept the sign-in, which may have expired. Try again.",
    ),
    "outage": (503, "{label} is not responding. Try again in a few minutes."),
    "configuration": (
        503,
        "This server's connection to {label} is not set up correctly. Tell an administrator: the "
        "server's log has the cause.",
    ),
}

blueprint = Blueprint("connect", __name__)


@blueprint.get(get_connect_path("<agreement_id>"))
def show_request(agreement_id: str) -> Response:
    return _render_request(_require_request(agreement_id))


@blueprint.post(get_connect_path("<agreement_id>"))
def submit_decision(agreement_id: str) -> Response:
    connect_request, requests = _require_request(agreement_id), get_connect_requests()
    decision, actor = request.form.getlist("decision"), get_auth().actor
    try:
        with _translate_errors(connect_request):
            if decision == ["deny"]:
                requests.decline_request(actor, connect_request)
            elif decision == ["allow"] and connect_request.credential:
                requests.allow_request(actor, connect_request)
            elif decision not in (["allow"], ["connect"]):
                raise InvalidInputError("Use one of the buttons on this page.")
            elif connect_request.connection.kind == "api_key":
                requests.save_api_key(actor, connect_request, request.form.get("api_key", ""))
            else:
                flow = get_authorization_flow()
                return redirect_to_url(
                    flow.begin_authorization(actor, connect_request, get_browser_id())
                )
    except InvalidInputError as error:
        return _render_request(connect_request, error)
    return redirect_to_path(get_connect_path(agreement_id))


@blueprint.get(get_callback_path("<name>"))
def complete_authorization(name: str) -> Response:
    connect_request = _require_request(get_agreement_id(request.args.get("state", "")))
    with _translate_errors(connect_request):
        try:
            get_authorization_flow().complete_authorization(
                get_auth().actor,
                connect_request,
                get_browser_id(),
                name,
                request.args.to_dict(flat=False),
            )
        except AuthorizationFailedError as error:
            # The back button or a reload repeats a callback that has succeeded.
            if not (error.reason == "expired" and connect_request.is_complete):
                raise
    return redirect_to_path(get_connect_path(connect_request.agreement.id))


def _require_request(agreement_id: str) -> ConnectRequest:
    user = get_auth().require_login(next_path=get_current_path()).user
    try:
        return get_connect_requests().get_request(user.id, agreement_id)
    except RequestWithdrawnError as error:
        raise _build_withdrawn_error(error) from None
    except OtherUserError:
        raise PageError(
            403,
            "This link is for another account",
            f"You are signed in as {user.username}, but the application that showed this link uses "
            "another account. If that account is yours too, switch to it.\n\n"
            "If somebody sent you the link, close this page. Nothing was shared.",
            is_account_specific=True,
            next_path=get_connect_path(agreement_id),
        ) from None


def _render_request(connect_request: ConnectRequest, error: AuthzError | None = None) -> Response:
    connection, credential = connect_request.connection, connect_request.credential
    return render_form(
        "connect.html",
        error,
        user=get_auth().require_login().user,
        agreement=connect_request.agreement,
        connection=connection,
        credential=credential,
        scopes=credential.scopes
        if credential
        else get_authorization_flow().list_scopes(connection),
        is_complete=connect_request.is_complete,
    )


@contextmanager
def _translate_errors(connect_request: ConnectRequest) -> Iterator[None]:
    try:
        yield
    except RequestWithdrawnError as error:
        raise _build_withdrawn_error(error) from None
    except AuthorizationFailedError as error:
        label, path = (
            connect_request.connection.display_name,
            get_connect_path(connect_request.agreement.id),
        )
        status, message = _FAILURE_PAGES[error.reason]
        raise PageError(
            status,
            f"Connecting {label} did not finish",
            message.format(label=label),
            link=("Try again", request.script_root + path),
            code=error.code,
            next_path=path,
        ) from None


def _build_withdrawn_error(error: RequestWithdrawnError) -> PageError:
    return PageError(404, "This link is no longer valid", str(error), next_path=ACCOUNT_PATH)
