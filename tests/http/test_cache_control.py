import pytest
from hypothesis import given
from hypothesis import strategies as st

from authz.http.cache_control import compute_cache_ttl

RESPONSE_DATE, EXPIRY_DATE = "Mon, 04 Jan 2027 12:00:00 GMT", "Mon, 04 Jan 2027 13:00:00 GMT"


@pytest.mark.parametrize(
    ("headers", "expected_ttl"),
    [
        ({}, 300),
        ({"cache-control": "public, max-age=3600"}, 3600),
        ({"cache-control": 'Public,MAX-AGE="3600"'}, 3600),
        ({"cache-control": "max-age=3600", "age": "600"}, 3000),
        ({"cache-control": "max-age=31536000"}, 86400),
        ({"cache-control": "max-age=0"}, 60),
        ({"cache-control": "max-age=-900"}, 60),
        ({"cache-control": "max-age=3600, No-Store"}, 60),
        ({"cache-control": "no-cache"}, 60),
        ({"date": RESPONSE_DATE, "expires": EXPIRY_DATE}, 3600),
        ({"date": RESPONSE_DATE, "expires": EXPIRY_DATE, "cache-control": "max-age=120"}, 120),
        ({"expires": "0"}, 60),
        ({"date": RESPONSE_DATE, "expires": "Mon Jan  4 13:00:00 2027"}, 3600),
        ({"date": RESPONSE_DATE, "expires": "monday, 04-jan-27 13:00:00 gmt"}, 3600),
        ({"date": RESPONSE_DATE, "expires": EXPIRY_DATE.replace("04", "44")}, 60),
        ({"date": RESPONSE_DATE, "expires": EXPIRY_DATE.replace("GMT", "PST")}, 60),
        ({"cache-control": "max-age=3600", "age": "600, 5"}, 3000),
        ({"cache-control": "max-age=3600", "age": "soon"}, 3600),
        ({"cache-control": "max-age=120, max-age=3600"}, 120),
        ({"cache-control": r'new="a\", max-age=9000, b", max-age=120'}, 120),
        ({"cache-control": "max-age=3600", "vary": "Accept, *"}, 60),
    ],
)
def test_cache_ttl_follows_headers_within_one_minute_and_one_day(headers, expected_ttl):
    assert compute_cache_ttl(headers, 1_800_000_000) == expected_ttl


HEADER_FRAGMENTS = st.sampled_from(
    ["max-age=", "9" * 400, ",", '"', "Mon, 04 Jan ", " 12:00:00 GMT", "²", "-"]
)
HEADER_VALUES = st.lists(HEADER_FRAGMENTS | st.text(max_size=4), max_size=5).map("".join)


@given(st.dictionaries(st.sampled_from(["cache-control", "age", "date", "expires"]), HEADER_VALUES))
def test_cache_ttl_stays_in_bounds_for_arbitrary_headers(headers):
    assert 60 <= compute_cache_ttl(headers, 1_800_000_000) <= 86400
