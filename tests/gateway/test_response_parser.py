"""The parser for upstream responses, compared with h11 on edited responses."""

import asyncio
import re
from itertools import pairwise

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.gateway.http_client import parser as parser_module
from authz.gateway.http_client.errors import UpstreamError
from authz.gateway.http_client.parser import HttpResponseParser
from authz.gateway.http_client.response import UpstreamResponse

VALID_RESPONSES = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 5\r\n\r\nhello",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 202\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"3;a=b\r\nabc\r\nA \r\n0123456789\r\n0\r\nChecksum: 1\r\n\r\n",
    b"HTTP/1.0 204 No Content\r\nConnection: close\r\nEmpty:\r\n\r\n",
)
INSERTIONS = (
    *(b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b",", b"0", b"1", b"-", b"_", b"\0", b"\xff"),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"0\r\n\r\n"),
)


def parse_chunks(chunks):
    """Return the status and the body, or None if the response is invalid or incomplete."""
    response = UpstreamResponse(asyncio.Transport(), None)
    parser = HttpResponseParser(response)
    try:
        for chunk in chunks:
            parser.parse_data(chunk)
            if parser.is_complete:
                response.end_body()
                return response.status, response.peek_complete_body()
    except UpstreamError:
        pass
    return None


def parse_with_h11(data):
    connection = h11.Connection(h11.CLIENT)
    connection.send(h11.Request(method="GET", target="/", headers=[("host", "example.com")]))
    connection.receive_data(data)
    status, body = None, b""
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        assert event is not h11.NEED_DATA
        status = getattr(event, "status_code", status)
        body += getattr(event, "data", b"")
    return status, body


def normalize_for_h11(data):
    """Remove a repeated coding, and the whitespace that RFC 9112 §7.1.1 allows before `;`."""
    data = re.sub(rb"(Transfer-Encoding: chunked\r\n)\1", rb"\1", data)
    return re.sub(rb"(?<=\r\n3)[\t ](?=;)", b"", data)


def test_valid_response_is_parsed_at_every_split_index():
    for data in VALID_RESPONSES:
        for index in range(len(data)):
            assert parse_chunks([data[:index], data[index:]]) == parse_with_h11(data)


@pytest.mark.parametrize(
    ("second_header", "size_line", "expected_result"),
    [
        (b"Transfer-Encoding: Chunked", b"2", (200, b"ok")),
        (b"Transfer-Encoding: gzip", b"2", None),
        (b"Content-Length: 2", b"2", None),
        (b"Server: example", b"2 ; name=value", (200, b"ok")),
    ],
)
def test_chunked_body_is_accepted_if_its_framing_is_unambiguous(
    second_header, size_line, expected_result
):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n%b\r\n\r\n" % second_header

    assert parse_chunks([head, size_line, b"\r\nok\r\n0\r\n\r\n"]) == expected_result


def test_headers_and_trailers_in_single_bytes_are_not_searched_repeatedly(monkeypatch):
    fields = b"a:\r\n" * 200 + b"\r\n"
    data = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n%b0\r\n%b" % (fields, fields)
    search_empty_line, searched_lengths = parser_module._search_empty_line, []

    def record_search(text, index):
        searched_lengths.append(len(text) - index)
        return search_empty_line(text, index)

    monkeypatch.setattr(parser_module, "_search_empty_line", record_search)

    assert parse_chunks(bytes([byte]) for byte in data) == (200, b"")
    assert sum(searched_lengths) <= 3 * len(data)


@given(st.sampled_from(VALID_RESPONSES), st.sampled_from(INSERTIONS), st.data())
def test_accepted_response_equals_that_of_h11_however_it_is_split(response, insertion, data):
    indexes = st.integers(0, len(response))
    index = data.draw(indexes)
    response = response[:index] + insertion + response[index + data.draw(st.integers(0, 2)) :]
    boundaries = [0, *sorted(data.draw(st.lists(indexes, max_size=5))), None]

    result = parse_chunks([response])

    assert result is None or result == parse_with_h11(normalize_for_h11(response))
    assert parse_chunks(response[start:end] for start, end in pairwise(boundaries)) == result
