"""Flash messages: one message, stored in a signed cookie, that the next page displays."""

from urllib.parse import quote, unquote

from authz.common.clock import MINUTE
from authz.server.web import cookies

# Reverse proxies limit the size of response headers.
MAX_FLASH_MESSAGE_BYTES = 300

_COOKIE_NAME = "notice"


def set_flash_message(message: str, kind: str = "success") -> None:
    """Store `message` for the next page. It must not contain a secret.

    `kind` is the CSS class of the notice: "success", "info", "warning" or "danger".
    """
    value = f"{kind}.{quote(message.encode()[:MAX_FLASH_MESSAGE_BYTES], safe='')}"
    cookies.set_signed_cookie(_COOKIE_NAME, value, 10 * MINUTE)


def pop_flash_message() -> tuple[str, str] | None:
    """Delete the stored message. Return its `(kind, message)`, or None if none is valid."""
    if cookies.get_cookie(_COOKIE_NAME) is None:
        return None
    kind, _, message = (cookies.get_signed_cookie(_COOKIE_NAME) or "").partition(".")
    cookies.set_cookie(_COOKIE_NAME, None)
    return (kind, unquote(message)) if kind else None
