"""Computing the freshness lifetime of an HTTP response (RFC 9111 §4.2).

Werkzeug's parsers are not used because they differ from the RFC: they take the last of repeated
directives, return negative ages, and discard an entire header (including `no-store`) that has an
unclosed quote.
"""

import re
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from authz.common.clock import DAY, MINUTE

# Without a minimum TTL, every step of one login would fetch the document again.
MIN_TTL = MINUTE
DEFAULT_TTL = 5 * MINUTE
# The maximum TTL bounds the time until a changed document takes effect.
MAX_TTL = DAY
# The stored headers that still apply after a 304 response that omits them (RFC 9111 §3.2).
CACHE_HEADERS = ("cache-control", "expires", "vary")

# A comma inside a quoted string does not separate directives.
_DIRECTIVE_PATTERN = re.compile(r'(?:[^,"]|"(?:[^"\\]|\\.?)*"?)+')


def compute_cache_ttl(headers: Mapping[str, str], now: float) -> int:
    """Return the response's TTL in seconds from `now`, clamped between MIN_TTL and MAX_TTL.

    The names in `headers` must be lowercase.
    """
    age = _parse_delta_seconds(headers.get("age", "").partition(",")[0])
    ttl = _compute_freshness_lifetime(headers, now) - age
    return int(min(max(ttl, MIN_TTL), MAX_TTL))


def _compute_freshness_lifetime(headers: Mapping[str, str], now: float) -> float:
    directives: dict[str, str] = {}
    for directive in _DIRECTIVE_PATTERN.findall(headers.get("cache-control", "").lower()):
        name, _, value = directive.partition("=")
        directives.setdefault(name.strip(), value)
    if "no-store" in directives or "no-cache" in directives:
        return 0
    # A response with `Vary: *` matches no later request (RFC 9111 §4.1).
    if "*" in map(str.strip, headers.get("vary", "").split(",")):
        return 0
    if "max-age" in directives:
        return _parse_delta_seconds(directives["max-age"])
    if "expires" in headers:
        generated_at = _parse_http_date(headers.get("date", "")) or now
        return _parse_http_date(headers["expires"]) - generated_at
    return DEFAULT_TTL


def _parse_delta_seconds(text: str) -> int:
    """Parse a non-negative, optionally quoted integer. Return 0 if `text` is invalid."""
    match = re.fullmatch(r'\s*"?0*([0-9]+)"?\s*', text[:100])
    return int(match[1]) if match else 0


def _parse_http_date(text: str) -> float:
    """Return the Unix timestamp of `text`, or 0 if the date is invalid or not in GMT.

    A cache must treat such a date as a time in the past (RFC 9111 §4.2, §5.3).
    """
    try:
        parsed_date = parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return 0
    return 0 if parsed_date.utcoffset() else parsed_date.replace(tzinfo=UTC).timestamp()
