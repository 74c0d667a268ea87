"""Moving an installation to another database, or to another issuer."""

from contextlib import closing, suppress

from authz.common.clock import Clock
from authz.common.encoding import generate_secret
from authz.errors import AuthzError, ConflictError
from authz.server.audit import Actor, AuditLog
from authz.server.cache_revision import CacheRevision
from authz.server.keys.master import MasterKeyStore
from authz.server.keys.secret_store import encrypt_with_master_key
from authz.server.maintenance import replicas
from authz.server.maintenance.backup import revoke_all_credentials
from authz.server.maintenance.installation import open_existing_database
from authz.server.settings import Settings
from authz.server.store import dump, schema
from authz.server.store.database import Connection, Database
from authz.server.store.tables import installation


def copy_database(settings: Settings, url: str, actor: Actor, clock: Clock) -> int:
    """Copy every row to the empty database at `url`, and return the number of rows.

    Sessions stay valid. The source database is marked as migrated first, so that the source and the
    target are never usable at the same time.
    """
    with open_existing_database(settings) as source, closing(Database(url)) as target:
        audit_log, cache_revision = AuditLog(clock), CacheRevision(source)

        def mark_source_migrated(conn: Connection) -> int:
            schema.migrate_schema(conn)
            cache_revision.increment_revision(conn)
            replicas.require_replicas_stopped(conn, clock())
            return installation.increment_counter(conn, "moves")

        def populate_target(conn: Connection) -> int:
            _require_empty_database(conn)
            with source.open_snapshot() as snapshot, closing(dump.dump_rows(snapshot)) as batches:
                row_count = dump.load_rows(conn, schema.list_schema_versions()[-1], batches)
            audit_log.record_event(conn, "database.moved", actor, rows=row_count)
            return row_count

        target.run_query(_require_empty_database)
        source.run_transaction(mark_source_migrated)
        try:
            return target.run_transaction(populate_target)
        except BaseException:
            with suppress(AuthzError):
                source.run_transaction(installation.increment_counter, "moves", -1)
            raise


def _require_empty_database(conn: Connection) -> None:
    schema.acquire_schema_lock(conn)
    if schema.is_initialized(conn):
        raise ConflictError(
            "The target database is already initialized. Specify an empty database."
        )


def change_issuer(settings: Settings, actor: Actor, clock: Clock) -> tuple[str, dict[str, int]]:
    """Bind the database to `settings.issuer`, and revoke all credentials.

    Return the previous issuer and the number of deleted rows by table.
    """
    master_keys = MasterKeyStore(settings)
    audit_log = AuditLog(clock)

    def update_issuer(
        conn: Connection, cache_revision: CacheRevision
    ) -> tuple[str, dict[str, int]]:
        schema.migrate_schema(conn)
        cache_revision.increment_revision(conn)
        previous_installation = installation.get_installation(conn)
        if previous_installation.issuer == settings.issuer:
            raise ConflictError(
                f"The database is already bound to the issuer {previous_installation.issuer}. "
                "Change `issuer` in the settings, then retry."
            )
        replicas.require_replicas_stopped(conn, clock())
        installation.require_database_not_migrated(conn)
        # Replace the root secret, so that old credentials stay invalid if the issuer is reverted.
        root_secret = encrypt_with_master_key(
            master_keys, previous_installation.master_id, generate_secret()
        )
        installation.update_installation(conn, issuer=settings.issuer, root_secret=root_secret)
        deleted_row_counts = revoke_all_credentials(conn, settings, cache_revision, actor, clock)
        audit_log.record_event(
            conn, "issuer.moved", actor, old=previous_installation.issuer, issuer=settings.issuer
        )
        return previous_installation.issuer, deleted_row_counts

    with open_existing_database(settings) as db:
        return db.run_transaction(update_issuer, CacheRevision(db))
