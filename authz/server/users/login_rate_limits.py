"""Rate limits on login attempts, designed so that an attacker cannot lock a user out.

No limit depends on whether a username exists, and a username is never blocked globally. Attempts
count against the pair of username and IP address. A known browser, which has logged in with the
username before, has a separate counter.
"""

import ipaddress
from dataclasses import dataclass

from authz.common.clock import DAY, HOUR, MINUTE, Clock
from authz.http.addresses import get_rate_limit_key
from authz.server.keys.secret_store import SecretStore
from authz.server.rate_limit import Counter, RateLimit
from authz.server.store.database import Connection, Database
from authz.server.store.tables import tickets
from authz.server.store.tables.tickets import OneTimeRecord
from authz.server.store.tables.users import User
from authz.server.users.errors import RateLimitError
from authz.server.users.sessions import LoginContext

ATTEMPT_WINDOW = 5 * MINUTE
MAX_PASSWORD_ATTEMPTS = 10
MAX_ATTEMPTS_PER_IP = 100
# After this many failures for a username in an hour, MAX_ATTEMPTS_UNDER_ATTACK replaces
# MAX_PASSWORD_ATTEMPTS for that username.
ATTACK_FAILURE_THRESHOLD = 50
MAX_ATTEMPTS_UNDER_ATTACK = 2
# An untrusted proxy may forward spoofed IP addresses, so its callers also share limits that are
# this multiple of one caller's limits.
PROXY_LIMIT_FACTOR = 10
# Only a caller who knows the password can exhaust this limit.
MAX_OTP_ATTEMPTS = 10
OTP_ATTEMPT_WINDOW = HOUR
KNOWN_BROWSER_TTL = 180 * DAY


@dataclass(frozen=True, slots=True)
class LoginAttempt:
    """The counters that the result of one login attempt updates."""

    # The counter of this limit is already incremented for the attempt, and is reset if the attempt
    # succeeds.
    rate_limit: RateLimit
    # These counters are incremented only on failure, so that many users behind one IP address are
    # not throttled.
    failure_counters: tuple[Counter, ...] = ()


class LoginRateLimiter:
    """Counts password, one-time password and passkey attempts."""

    def __init__(self, db: Database, secret_store: SecretStore, clock: Clock) -> None:
        self._db = db
        self._secret_store = secret_store
        self._clock = clock

    def count_password_attempt(self, username: str, login_context: LoginContext) -> LoginAttempt:
        """Count an attempt before the password is verified, or raise `RateLimitError`.

        Pass the result to `record_success` or `record_failure`.
        """
        if browser_key := self._find_known_browser_key(username, login_context):
            return self._count_attempt(_build_limit(browser_key, MAX_PASSWORD_ATTEMPTS))

        peer_key = get_rate_limit_key(login_context.ip_address)
        is_proxied = login_context.forwarded_for and _is_non_global_address(
            login_context.ip_address
        )
        forwarded_key = get_rate_limit_key(login_context.forwarded_for) if is_proxied else ""
        failure_limits = self._build_failure_limits(username, peer_key, forwarded_key)
        for rate_limit in failure_limits:
            self._db.run_query(rate_limit.check_attempt, self._clock())

        username_counter = Counter(self._derive_key("name", username), HOUR)
        failure_count = self._db.run_query(username_counter.get_count, self._clock())
        is_under_attack = failure_count >= ATTACK_FAILURE_THRESHOLD
        pair_limit = _build_limit(
            self._derive_key("pair", username, peer_key, forwarded_key),
            MAX_ATTEMPTS_UNDER_ATTACK if is_under_attack else MAX_PASSWORD_ATTEMPTS,
        )
        return self._count_attempt(pair_limit, (*failure_limits, username_counter))

    def count_otp_attempt(
        self, user: User, method: str, login_context: LoginContext
    ) -> LoginAttempt:
        """Count an attempt with `method` ("totp" or "recovery_code"), or raise `RateLimitError`.

        A known browser has its own counter, which an attacker with the password cannot exhaust.
        """
        owner_id = self._find_known_browser_key(user.username, login_context) or user.id
        return self._count_attempt(self._build_otp_limit(method, owner_id))

    def should_audit_passkey_failure(self, login_context: LoginContext) -> bool:
        """Count a passkey failure, and return whether its IP address is within the limit.

        Passkeys cannot be brute-forced, so the limit bounds only the number of audit events.
        """
        key = self._derive_key("passkey", get_rate_limit_key(login_context.ip_address))
        try:
            self._count_attempt(_build_limit(key, MAX_ATTEMPTS_PER_IP))
        except RateLimitError:
            return False
        return True

    def reset_otp_attempts(self, conn: Connection, user: User) -> None:
        for method in "totp", "recovery_code":
            self._build_otp_limit(method, user.id).reset_count(conn)

    def record_failure(self, conn: Connection, attempt: LoginAttempt) -> None:
        for counter in attempt.failure_counters:
            counter.increment_count(conn, self._clock())

    def record_success(self, conn: Connection, attempt: LoginAttempt) -> None:
        attempt.rate_limit.reset_count(conn)

    def store_known_browser(
        self, conn: Connection, user: User, login_context: LoginContext
    ) -> None:
        """Mark the browser as known for `user` for the next `KNOWN_BROWSER_TTL` seconds."""
        browser_key = self._derive_key("browser", user.username, login_context.browser_id)
        tickets.delete_one_time_records(conn, id=browser_key)
        expires_at = int(self._clock()) + KNOWN_BROWSER_TTL
        record = OneTimeRecord(
            id=browser_key, kind="known_browser", user_id=user.id, expires_at=expires_at
        )
        tickets.insert_one_time_record(conn, record)

    def _find_known_browser_key(self, username: str, login_context: LoginContext) -> str | None:
        browser_key = self._derive_key("browser", username, login_context.browser_id)
        record = self._db.run_query(
            tickets.get_one_time_record, "known_browser", browser_key, int(self._clock())
        )
        return browser_key if record else None

    def _count_attempt(
        self, rate_limit: RateLimit, failure_counters: tuple[Counter, ...] = ()
    ) -> LoginAttempt:
        # The read-only check comes first, so that requests over the limit cause no writes.
        self._db.run_query(rate_limit.check_attempt, self._clock())
        rate_limit.commit_attempt(self._db, self._clock())
        return LoginAttempt(rate_limit, failure_counters)

    def _build_failure_limits(
        self, username: str, peer_key: str, forwarded_key: str
    ) -> list[RateLimit]:
        """Return the caller's failure limits, and those of its proxy if `forwarded_key` is set."""
        address_key = self._derive_key("address", peer_key, forwarded_key)
        limits = [_build_limit(address_key, MAX_ATTEMPTS_PER_IP)]
        if forwarded_key:
            proxy_key = self._derive_key("proxy", peer_key)
            proxy_username_key = self._derive_key("proxy", peer_key, username)
            limits += [
                _build_limit(proxy_key, MAX_ATTEMPTS_PER_IP * PROXY_LIMIT_FACTOR),
                _build_limit(proxy_username_key, MAX_PASSWORD_ATTEMPTS * PROXY_LIMIT_FACTOR),
            ]
        return limits

    def _build_otp_limit(self, method: str, owner_id: str) -> RateLimit:
        key = self._derive_key(method, owner_id)
        return RateLimit(key, OTP_ATTEMPT_WINDOW, MAX_OTP_ATTEMPTS, RateLimitError)

    def _derive_key(self, *parts: str) -> str:
        # The key is hashed, because users sometimes enter their password in the username field.
        return self._secret_store.compute_hmac("throttle", repr(parts))


def _build_limit(key: str, max_attempts: int) -> RateLimit:
    return RateLimit(key, ATTEMPT_WINDOW, max_attempts, RateLimitError)


def _is_non_global_address(ip_address: str | None) -> bool:
    """Return whether `ip_address` is valid and not globally routable.

    A reverse proxy usually connects from such an IP address.
    """
    try:
        return not ipaddress.ip_network(get_rate_limit_key(ip_address)).is_global
    except ValueError:
        return False
