"""Storage of pushed requests and device authorization requests until the user decides.

Unauthenticated callers can send both kinds of request, so both are rate limited.
"""

from collections.abc import Callable
from functools import partial

from authz.common.clock import MINUTE, Clock
from authz.http.addresses import get_rate_limit_key
from authz.server.keys.secret_store import SecretStore
from authz.server.oauth.request import OAuthRequest
from authz.server.rate_limit import RateLimit
from authz.server.store.database import Connection, Database
from authz.server.store.tables import tickets
from authz.server.store.tables.tickets import OneTimeRecord
from authz.server.wsgi.errors import OAuthRequestError

# The TTL allows enough time for the user to log in. It is also the window of each rate limit.
PENDING_REQUEST_TTL = 10 * MINUTE
# Each approved client that authenticates has a separate limit of this size. All other clients share
# one limit of this size.
MAX_PENDING_REQUESTS = 10_000
# The first RESERVED_REQUESTS_PER_IP requests from each IP address count against a separate limit of
# MAX_PENDING_REQUESTS. Otherwise ten IP addresses could exhaust the shared limit.
RESERVED_REQUESTS_PER_IP = 5


class PendingRequestStore:
    def __init__(self, db: Database, secret_store: SecretStore, clock: Clock) -> None:
        self._db = db
        self._secret_store = secret_store
        self._clock = clock

    def store_request(
        self, request: OAuthRequest, max_requests_per_ip: int, *records: OneTimeRecord
    ) -> bool:
        """Store the `records` of `request`. Raise `OAuthRequestError` if a limit is exceeded.

        Return False, storing no record, if the ID of the first record is already in use.
        """
        now, kind, client = self._clock(), records[0].kind, request.client

        def enforce_limits(
            conn: Connection, apply_limit: Callable[[RateLimit, Connection, float], int]
        ) -> None:
            if client.approved and request.auth_method != "none":
                apply_limit(self._build_rate_limit(f"{kind} client {client.id}"), conn, now)
                return
            ip_key = get_rate_limit_key(request.ip_address)
            ip_limit = self._build_rate_limit(f"{kind} from {ip_key}", max_requests_per_ip)
            request_count = apply_limit(ip_limit, conn, now)
            tier = "first" if request_count <= RESERVED_REQUESTS_PER_IP else "later"
            apply_limit(self._build_rate_limit(f"{kind} {tier}"), conn, now)

        def insert_records(conn: Connection) -> bool:
            enforce_limits(conn, RateLimit.consume_attempt)
            return all(tickets.insert_one_time_record(conn, record) for record in records)

        # Check the limits in a read transaction first, so that requests that exceed a limit take no
        # write lock.
        self._db.run_query(enforce_limits, RateLimit.check_attempt)
        return self._db.run_transaction(insert_records)

    def _build_rate_limit(self, name: str, max_requests: int = MAX_PENDING_REQUESTS) -> RateLimit:
        key = self._secret_store.compute_hmac("throttle", name)
        build_error = partial(_build_rate_limit_error, max_requests)
        return RateLimit(key, PENDING_REQUEST_TTL, max_requests, build_error)


def _build_rate_limit_error(limit: int, retry_after: int) -> OAuthRequestError:
    error_description = (
        f"The limit is {limit} pending requests per {PENDING_REQUEST_TTL // MINUTE} minutes."
    )
    error = OAuthRequestError(
        "temporarily_unavailable", "too_many_pending", error_description, status=429
    )
    error.extra_headers.append(("Retry-After", str(retry_after)))
    return error
