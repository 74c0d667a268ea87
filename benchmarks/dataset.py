"""A dataset of any size, generated in SQL, and load plans that access rows throughout it.

For every ten grants, there is one user, one audit entry and one client. Half of the clients are
machine clients. The other half are CIMD clients. The first CIMD client has 10% of the grants.
"""

import itertools
import json
import random
import secrets
import time
from collections.abc import Iterator, Mapping

import msgspec
from sqlalchemy import Connection, Table, bindparam, text

from authz.common.clock import DAY
from authz.server.clients.secrets import generate_client_secret
from authz.server.oauth.tokens.refresh_tokens import RefreshToken
from authz.server.store.tables import audit, clients, grants, users
from authz.server.store.tables.clients import CachedResponse
from benchmarks import token_plans
from benchmarks.load import LoadPlan, LoadRequest, build_form_request
from benchmarks.server import BenchmarkServer
from tests.support.auth_server import NOTES_RESOURCE, build_client_document

# The number of machine clients that request tokens, and the minimum number of CIMD clients that
# refresh tokens, if the dataset has enough clients.
ACTIVE_CLIENT_COUNT = 20_000
# These URLs are never fetched, because the cached documents stay fresh for the entire run.
_CLIENT_URL_TEMPLATE = "https://app{}.invalid/client.json"
LARGEST_CLIENT_ID = _CLIENT_URL_TEMPLATE.format(0)
_ROW_INDEX_CTE = (
    "WITH RECURSIVE numbers(n) AS "
    "(SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {})"
)


def _format_id(prefix: str, index: int) -> str:
    return f"{prefix}_{index:024}"


def _build_id_sql(prefix: str, index_sql: str) -> str:
    """Return the SQL equivalent of `_format_id`."""
    return f"'{prefix}_000000' || substr(CAST(1000000000000000000 + ({index_sql}) AS TEXT), 2)"


def _build_text_sql(template: str, index_sql: str = "n") -> str:
    """Return SQL that replaces `{}` in `template` with the value of `index_sql`."""
    escaped_template = template.replace(":", r"\:")
    return f"replace('{escaped_template}', '{{}}', CAST({index_sql} AS TEXT))"


def _build_timestamp_sql(now: int, row_count: int) -> str:
    """Return SQL that distributes `row_count` timestamps evenly over the 30 days before `now`."""
    return f"{now - 30 * DAY} + n * {30 * DAY} / {row_count}"


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _insert_copies(
    conn: Connection, table: Table, record: object, row_count: int, overrides: Mapping[str, str]
) -> None:
    """Insert `row_count` copies of `record` into `table`.

    `overrides` maps column keys to SQL expressions, in which `n` is the row index.
    """
    columns = [column for column in table.c if column is not table.autoincrement_column]
    values = ", ".join(overrides.get(column.key, f":{column.key}") for column in columns)
    parameters = [
        bindparam(column.key, getattr(record, column.key, None), type_=column.type)
        for column in columns
        if column.key not in overrides
    ]
    column_names = ", ".join(f'"{column.name}"' for column in columns)
    query = f"{_ROW_INDEX_CTE.format(row_count)} SELECT {values} FROM numbers"  # noqa: S608
    statement = text(f"INSERT INTO {table.name} ({column_names}) {query}")
    # Rebuilding an index is much faster than inserting into it in random order.
    for index in table.indexes:
        index.drop(conn)
    conn.execute(statement.bindparams(*parameters))
    for index in table.indexes:
        index.create(conn)


class Dataset:
    """Generated rows in the database of `server`. Call `populate_database` first."""

    def __init__(self, server: BenchmarkServer, grant_count: int) -> None:
        self.server = server
        self._container = server.auth_server.container
        self._grant_count = grant_count
        self._user_count = grant_count // 10
        self._clients_per_kind = grant_count // 20
        # All generated grants share the secret of this token.
        self._template_token = RefreshToken.generate_initial_token("g")
        self._machine_credentials: list[tuple[str, str]] = []
        self._random = random.Random(0)
        self._active_client_stride = max(self._clients_per_kind // ACTIVE_CLIENT_COUNT, 1)
        active_grant_indexes = list(self._iterate_active_grant_indexes())
        self.active_grant_count = len(active_grant_indexes)
        self._unused_grant_indexes = iter(active_grant_indexes)

    def populate_database(self) -> None:
        db, now = self._container.db, int(time.time())
        self._insert_users()
        self._insert_machine_clients(now)
        self._assign_client_secrets()
        self._insert_cimd_clients(now)
        self._insert_audit_entries(now)
        self._insert_grants(now)
        statement = "PRAGMA wal_checkpoint(TRUNCATE)" if db.sqlite_path else "VACUUM ANALYZE"
        db.run_query(lambda conn: conn.execute(text(statement)).close())

    def _insert_users(self) -> None:
        user = msgspec.structs.replace(self.server.user, admin=False)
        overrides = {
            "id": _build_id_sql("u", "n"),
            "username": _build_text_sql("user{}"),
            "email": _build_text_sql("user{}@example.com"),
            "name": _build_text_sql("User {}"),
        }
        self._container.db.run_transaction(
            _insert_copies, users.users, user, self._user_count, overrides
        )

    def _insert_machine_clients(self, now: int) -> None:
        client = self._container.db.run_query(
            clients.get_client, self.server.machine_client.id, now
        )
        registration = _encode_json(json.loads(client.registration) | {"client_name": "App {}"})
        self._insert_clients(
            client, now, id=_build_id_sql("c", "n"), registration=_build_text_sql(registration)
        )

    def _insert_cimd_clients(self, now: int) -> None:
        url = _CLIENT_URL_TEMPLATE
        redirect_uris = [url.replace("client.json", "callback"), "http://127.0.0.1/callback"]
        document = build_client_document(url, client_name="App {}", redirect_uris=redirect_uris)
        response = CachedResponse(
            text=_encode_json(document), fetched_at=now, fresh_until=now + DAY
        )
        self._insert_clients(
            self._container.client_registry.build_cimd_row(url, ""),
            now,
            id=_build_text_sql(url),
            cached_response=_build_text_sql(_encode_json(response)),
        )

    def _insert_clients(self, record: object, now: int, **overrides: str) -> None:
        overrides |= {
            "name": _build_text_sql("App {}"),
            "revocation_id": _build_text_sql("revocation-{}"),
            "created_at": _build_timestamp_sql(now, self._clients_per_kind),
            "last_used_at": str(now - DAY),
        }
        self._container.db.run_transaction(
            _insert_copies, clients.clients, record, self._clients_per_kind, overrides
        )

    def _assign_client_secrets(self) -> None:
        """Generate secrets for the active machine clients only, because hashing needs Python."""
        active_count, rows = min(self._clients_per_kind, ACTIVE_CLIENT_COUNT), []
        for index in self._random.sample(range(self._clients_per_kind), active_count):
            client_id = _format_id("c", index)
            secret, secret_record = generate_client_secret(self._container.secret_store, client_id)
            self._machine_credentials.append((client_id, secret))
            rows.append({"client_id": client_id, "secrets": [secret_record]})
        statement = clients.clients.update().filter_by(id=bindparam("client_id"))
        self._container.db.run_transaction(lambda conn: conn.execute(statement, rows))

    def _insert_audit_entries(self, now: int) -> None:
        db = self._container.db
        entry = db.run_query(audit.list_entries, audit.AuditFilter(), limit=1)[0]
        overrides = self._build_owner_overrides() | {
            "at": _build_timestamp_sql(now, self._user_count)
        }
        db.run_transaction(_insert_copies, audit.audit, entry, self._user_count, overrides)

    def _insert_grants(self, now: int) -> None:
        expiry_sql = f"{now + DAY} + n * 7919 % {29 * DAY}"
        overrides = self._build_owner_overrides() | {
            "id": _build_id_sql("g", "n"),
            "created_at": _build_timestamp_sql(now, self._grant_count),
            "expires_at": expiry_sql,
            "min_expires_at": expiry_sql,
        }
        # Most real grants have been refreshed, and the first refresh increases the row size.
        rotations = ((time.time() - DAY, secrets.token_urlsafe(16)),)
        grant = msgspec.structs.replace(
            self.server.build_grant(self._template_token, ""), rotations=rotations
        )
        self._container.db.run_transaction(
            _insert_copies, grants.grants, grant, self._grant_count, overrides
        )

    def _build_owner_overrides(self) -> dict[str, str]:
        # This expression must match `_get_client_index`.
        client_index = f"CASE WHEN n % 10 = 0 THEN 0 ELSE n * 7 / 3 % {self._clients_per_kind} END"
        return {
            "user_id": _build_id_sql("u", f"n * 7919 % {self._user_count}"),
            "client_id": _build_text_sql(_CLIENT_URL_TEMPLATE, client_index),
        }

    def _get_client_index(self, grant_index: int) -> int:
        return grant_index % 10 and grant_index * 7 // 3 % self._clients_per_kind

    def _iterate_active_grant_indexes(self) -> Iterator[int]:
        """Yield the index of each grant of an active client once, in pseudorandom order."""
        for sequence_number in range(self._grant_count):
            # The multiplier is prime, so the sequence is a permutation.
            index = sequence_number * 2_654_435_761 % self._grant_count
            if index % 10 and self._get_client_index(index) % self._active_client_stride == 0:
                yield index

    def build_client_credentials_plan(self) -> LoadPlan:
        """Build a plan with one request per active machine client, in a new random order."""
        self._random.shuffle(self._machine_credentials)
        return token_plans.build_client_credentials_plan(
            self.server.port, self._machine_credentials
        )

    def build_refresh_plan(self, request_count: int) -> LoadPlan:
        """Build a plan that refreshes a different grant, user and client in each request."""
        secret_store, requests = self._container.secret_store, []
        for index in itertools.islice(self._unused_grant_indexes, request_count):
            token = RefreshToken(_format_id("g", index), 1, self._template_token.secret)
            requests.append(
                _build_refresh_request(self._get_client_index(index), token.to_string(secret_store))
            )
        return LoadPlan(self.server.port, requests, single_use=True)

    def build_cimd_warm_up_plan(self) -> LoadPlan:
        """Build a plan that loads each active CIMD client into the cache without using a grant."""
        client_indexes = range(0, self._clients_per_kind, self._active_client_stride)
        requests = [_build_refresh_request(index, "none") for index in client_indexes]
        return LoadPlan(
            self.server.port, requests, "invalid_grant", unique_matches=False, expected_status=400
        )


def _build_refresh_request(client_index: int, refresh_token: str) -> LoadRequest:
    return build_form_request(
        "/token",
        grant_type="refresh_token",
        client_id=_CLIENT_URL_TEMPLATE.format(client_index),
        refresh_token=refresh_token,
        resource=NOTES_RESOURCE,
    )
