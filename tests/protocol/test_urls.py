from contextlib import suppress

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.common.logging import format_json_line
from authz.common.text import escape_unprintable
from authz.protocol.urls import build_well_known_url, canonicalize_resource_url, split_url

URL_FRAGMENTS = [
    *"/\\@:.#?[]% \t",
    "..",
    "%2e",
    "a.example",
    "B.example",
    "127.0.0.1",
    "::1",
    "443",
    "é",
]
URLS = st.lists(st.sampled_from(URL_FRAGMENTS), max_size=8).map(
    lambda fragments: "https://a" + "".join(fragments)
)


@pytest.mark.parametrize(
    "url",
    [
        "https://user@a.example/",
        "https://a.example\\@b.example/",
        "https://a.example/a/../b",
        "https://a.example/a/%2E%2e/b",
        "https://a.example/#",
        "https://a.example:99999/",
        "https://a.example:/",
        "https://a.example/\n",
        " https://a.example/",
        "https:///path",
        "https://[a.example]/",
        "https://а.example/",
        "javascript://a.example/",
        "http://a.example/",
        "http://localhost.a.example/",
    ],
)
def test_ambiguous_or_insecure_resource_url_is_rejected(url):
    with pytest.raises(ValueError, match=r"^(must|has) "):
        canonicalize_resource_url(url)


@given(URLS)
def test_accepted_url_has_same_host_in_http_client_and_stable_canonical_form(url):
    url_parts = None
    with suppress(ValueError):
        url_parts = split_url(url)

    if url_parts:
        assert httpx2.URL(url).host == url_parts.hostname
        canonical_url = canonicalize_resource_url(url)
        assert canonicalize_resource_url(canonical_url) == canonical_url


def test_well_known_suffix_is_inserted_between_host_and_path():
    assert (
        build_well_known_url("https://a.example/b/c?d", "x")
        == "https://a.example/.well-known/x/b/c?d"
    )
    assert build_well_known_url("https://a.example", "x") == "https://a.example/.well-known/x"


@given(st.text())
def test_escaped_text_and_json_log_lines_are_printable(text):
    assert escape_unprintable(text).isprintable()
    assert format_json_line({"name": text}).replace("\x7f", "").isprintable()
