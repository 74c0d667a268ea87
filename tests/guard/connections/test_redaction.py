"""Masking of a credential in any chunking and in common encodings."""

import html
import json
import sys
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import quote

import pytest

from authz.guard.connections import redaction
from authz.guard.connections.redaction import Redactor, SecretMask

SECRET = '/1a2B+c3"D\\4e_5F%6g=='


def redact_chunks(chunks):
    redactor = Redactor([SecretMask(SECRET)])
    return [redactor.redact_chunk(chunk, True) for chunk in chunks] + [
        redactor.redact_chunk(b"", False)
    ]


def escape_json(text):
    return json.dumps(text)[1:-1]


@pytest.mark.parametrize(
    "encoded_secret",
    [
        SECRET,
        quote(SECRET, safe=""),
        quote(quote(SECRET, safe=""), safe=""),
        html.escape(SECRET).replace("/", "&#x2F;").replace("+", "&#43;"),
        html.escape(html.escape(SECRET)),
        escape_json(html.escape(SECRET).replace("+", "&#43;")).replace("&", "\\u0026"),
        escape_json(SECRET).replace("/", "\\/").replace("+", "\\u002B").replace("=", "\\u003d"),
        escape_json(escape_json(escape_json(SECRET))),
    ],
)
def test_secret_is_masked_at_every_chunk_boundary(encoded_secret):
    padding = b"x" * 300
    body = padding + encoded_secret.encode() + padding
    for index in range(len(body)):
        output = b"".join(redact_chunks([body[:index], body[index:]]))
        assert output == padding + b"*" * len(encoded_secret) + padding


@pytest.mark.parametrize("encode", [b64encode, urlsafe_b64encode])
@pytest.mark.parametrize("username", [b"git:", b"user:", b"token:"])
@pytest.mark.parametrize("secret", ["k3y~0123456789?abcdef~", "A1b2" * 10])
def test_secret_in_base64_text_is_masked_at_every_chunk_boundary(encode, username, secret):
    body = encode(username + secret.encode() + b"@git.example")
    for index in range(len(body)):
        redactor = Redactor([SecretMask(secret)])
        output = redactor.redact_chunk(body[:index], True)
        output += redactor.redact_chunk(body[index:], False)

        # Each character has six bits. The two at the secret's ends also depend on other bytes.
        assert output.count(b"*") * 6 >= len(secret) * 8 - 8
        assert (len(output), output[:5], output[-15:]) == (len(body), body[:5], body[-15:])


def test_complete_event_is_not_delayed():
    assert redact_chunks([b"data: /1a2B\n\n", b"data: /1a"]) == [
        b"data: /1a2B\n\n",
        b"data: ",
        b"/1a",
    ]


@pytest.mark.parametrize(
    ("secret", "filler"),
    [("k" + "\\" * 30 + "!", b"k" + b"\\" * 200), ("k-" * 4000 + "!", b"k-" * 200_000)],
    ids=["backslashes", "repeated_prefix"],
)
def test_search_for_a_self_similar_secret_terminates(secret, filler, monkeypatch):
    monkeypatch.setattr(redaction, "MAX_SEARCH_CPU_SECONDS", 60)
    text = b"%s %s" % (filler, secret.encode())

    assert SecretMask(secret).mask_text(text) == b"%s %s" % (filler, b"*" * len(secret))


def test_secret_that_starts_inside_a_partial_match_is_masked():
    secret = "k-" * 10 + "end"

    assert SecretMask(secret).mask_text(b"k-" + secret.encode()) == b"k-" + b"*" * len(secret)


def test_text_that_remains_at_the_search_timeout_is_masked(monkeypatch, caplog):
    monkeypatch.setattr(redaction, "MAX_SEARCH_CPU_SECONDS", 0)

    output = SecretMask("...!").mask_text(b"data: %s %%2E..!\r\n\r\n" % (b"." * 100_000))

    assert output.endswith(b"*" * 100 + b"\r\n\r\n")
    assert len(output) == 100_017
    assert "were replaced with asterisks" in caplog.text


def test_secret_is_masked_across_search_windows(monkeypatch):
    monkeypatch.setattr(redaction, "_SEARCH_WINDOW_BYTES", 16)
    encoded_secret = quote(SECRET, safe="").encode()
    for padding in (b"x" * length for length in range(100)):
        output = SecretMask(SECRET).mask_text(padding + encoded_secret + padding)
        assert output == padding + b"*" * len(encoded_secret) + padding


@pytest.mark.parametrize("secret", ["ab." * 2730, "a" * 8190], ids=["short_runs", "long_run"])
def test_mask_is_not_much_larger_than_its_secret(secret):
    mask = SecretMask(secret)

    assert mask.mask_text(secret.encode()) == b"*" * len(secret)
    assert sum(map(sys.getsizeof, vars(mask).values())) < 3 * len(secret)
