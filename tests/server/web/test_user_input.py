"""Property tests for the parsing of `next` paths, usernames and TOTP codes."""

from urllib.parse import unquote, urljoin, urlsplit

from hypothesis import example, given
from hypothesis import strategies as st

from authz.errors import InvalidInputError
from authz.server.users.totp import is_totp_code
from authz.server.users.usernames import MAX_USERNAME_LENGTH, normalize_username, parse_username
from authz.server.web.context import sanitize_next_path

ISSUER = "https://auth.example/tenant"
PATH_FRAGMENTS = st.sampled_from([*"//.\\?#@:; \t\n", "..", "%2e", "%2f", "a", "é", "\u2215"])


@given(st.lists(PATH_FRAGMENTS).map("".join))
def test_sanitized_next_path_stays_under_issuer_url(raw_path):
    url = ISSUER + sanitize_next_path(f"/{raw_path}")

    assert urljoin(ISSUER, url).startswith(f"{ISSUER}/")
    assert ".." not in unquote(urlsplit(url).path).replace("\\", "/").split("/")
    assert url.isascii()
    assert url.isprintable()


@given(st.text() | st.text(st.characters(categories=["L", "M", "N"]), max_size=4))
@example("a" * MAX_USERNAME_LENGTH)
@example("a" * (MAX_USERNAME_LENGTH + 1))
@example("app:alice")
@example("_")
def test_valid_username_is_normalized_and_printable(raw_username):
    try:
        username = parse_username(raw_username)
    except InvalidInputError:
        return

    assert normalize_username(username) == username
    assert username.isprintable()
    assert username[0].isalnum()
    assert len(username) <= MAX_USERNAME_LENGTH
    assert not {":", " "} & set(username)


@given(st.lists(st.sampled_from(["", " ", "-", "\u00a0", "\u200b"]), min_size=6, max_size=6))
def test_totp_code_is_recognized_with_any_separators(separators):
    assert is_totp_code(
        "".join(f"{digit}{separator}" for digit, separator in enumerate(separators))
    )
