"""Creation, version checks and migration of the database schema."""

import functools
import importlib
import pkgutil
from pathlib import Path

from sqlalchemy import (
    Column,
    Connection,
    MetaData,
    PrimaryKeyConstraint,
    String,
    Table,
    inspect,
    text,
)

from authz.errors import ConfigurationError, StorageError
from authz.server.store.columns import table_metadata

_STORE_DIRECTORY = Path(__file__).parent
_MIGRATIONS_DIRECTORY = _STORE_DIRECTORY / "migrations"
VERSION_TABLE = "alembic_version"
_SCHEMA_LOCK_KEY = 0x617574687A  # "authz" in ASCII.


@functools.cache
def load_table_metadata() -> MetaData:
    """Import every table module, and return the metadata in which the tables are registered."""
    for module in pkgutil.iter_modules([str(_STORE_DIRECTORY / "tables")]):
        importlib.import_module(f"{__package__}.tables.{module.name}")
    return table_metadata


def list_schema_versions() -> list[str]:
    """Return the schema versions, oldest first.

    The versions are parsed from the migration file names, because Alembic is slow to import.
    """
    return sorted(
        path.name.partition("_")[0] for path in _MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")
    )


def is_initialized(conn: Connection) -> bool:
    return inspect(conn).has_table(VERSION_TABLE)


def get_schema_version(conn: Connection) -> str | None:
    """Return the database's schema version, or None if the database is not initialized.

    Raise `StorageError` if the version is unknown to this release.
    """
    if not is_initialized(conn):
        return None
    version: str | None = conn.scalar(text("SELECT version_num FROM alembic_version"))
    if version is not None and version not in list_schema_versions():
        raise StorageError(
            f"The database has schema version {version}, which is newer than this program. "
            "Upgrade authz, or restore a backup that this release made into an empty database."
        )
    return version


def is_schema_current(conn: Connection) -> bool:
    return get_schema_version(conn) == list_schema_versions()[-1]


def acquire_schema_lock(conn: Connection) -> None:
    """Serialize schema changes until commit. SQLite already serializes all write transactions."""
    if conn.dialect.name == "postgresql":
        conn.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _SCHEMA_LOCK_KEY})


def migrate_schema(conn: Connection, target_version: str | None = None) -> None:
    """Create or upgrade the schema to `target_version`, which defaults to the latest version.

    The migration runs in the caller's transaction, and blocks other replicas' migrations until that
    transaction ends.
    """
    latest_version = list_schema_versions()[-1]
    target_version = target_version or latest_version
    acquire_schema_lock(conn)
    if target_version == latest_version and not is_initialized(conn):
        _create_schema(conn, latest_version)
    elif get_schema_version(conn) != target_version:
        run_migrations(conn, target_version)


def _create_schema(conn: Connection, latest_version: str) -> None:
    """Create the latest schema without importing Alembic, which would add 9 MB to each worker."""
    existing_names = inspect(conn).get_table_names()
    if conflicting_names := sorted(load_table_metadata().tables.keys() & existing_names):
        raise ConfigurationError(
            "Another program has tables in this database with names that authz needs: "
            f"{', '.join(conflicting_names)}. Set `database` to an empty database."
        )
    load_table_metadata().create_all(conn, checkfirst=False)
    primary_key = PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc")
    version_table = Table(VERSION_TABLE, MetaData(), Column("version_num", String(32)), primary_key)
    version_table.create(conn)
    conn.execute(version_table.insert().values(version_num=latest_version))


def run_migrations(conn: Connection, target_version: str) -> None:
    """Run the Alembic migrations up to `target_version` on `conn`."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": conn})
    config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(config, target_version)
