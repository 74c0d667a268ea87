"""Column types, and helpers that convert between rows and records.

A column has an SQL name and a Python key, which differ in a few cases, such as `Column("person_id",
key="user_id")`. The SQL name is part of the stored format and never changes. It appears in
migrations, index names, backups and SQL text. Python code uses the key everywhere else: in
`table.c`, `filter_by`, `values`, `Index`, the `set_` of an upsert, the attributes of a result row,
and record fields.

Three interfaces use SQL names instead of keys: `Column.name`, strings in the `index_elements` of an
upsert (pass column objects), and reflected tables, which `dump.py` reads and writes.

In a record that is stored as JSON, `msgspec.field(name=...)` sets a stored name that is independent
of the Python field name.
"""

import importlib
from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec
from sqlalchemy import (
    ARRAY,
    DDL,
    BigInteger,
    ColumnElement,
    Connection,
    Dialect,
    Executable,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    any_,
    event,
    func,
    literal,
    select,
)

from authz.server.store.prepared import PreparedStatement

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite


table_metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)

# SQLite auto-increments a primary key only if its type is exactly INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")


class JsonText(TypeDecorator[Any]):
    """A text column that stores its value as JSON. None is stored as NULL."""

    impl = Text
    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Any:
        return lambda value: None if value is None else msgspec.json.encode(value).decode()

    def result_processor(self, dialect: Dialect, coltype: object) -> Any:
        return lambda value: None if value is None else msgspec.json.decode(value)


class EncryptedText(TypeDecorator[str]):
    """A text column that stores ciphertext from `SecretStore`.

    Master key rotation uses this type to find the columns to re-encrypt.
    """

    impl = Text
    cache_ok = True


def set_fill_factor(table: Table, percentage: int) -> None:
    """Make PostgreSQL leave space in the pages of `table`, so that an update writes no index.

    The `postgresql_with` option would import the PostgreSQL dialect on SQLite too.
    """
    statement = DDL(f"ALTER TABLE {table.name} SET (fillfactor = {percentage})")  # type: ignore[no-untyped-call]
    event.listen(table, "after_create", statement.execute_if(dialect="postgresql"))


def build_list_condition(
    conn: Connection, column: ColumnElement[str], values: Collection[str]
) -> ColumnElement[bool]:
    """Return a condition that `column` is in `values`, with one parameter for the whole list."""
    if conn.dialect.name == "postgresql":
        return column == any_(literal(list(values), ARRAY(Text)))
    elements = func.json_each(literal(list(values), JsonText)).table_valued("value")
    return column.in_(select(elements.c.value))


def fetch_all[R: msgspec.Struct](
    conn: Connection, record_type: type[R], statement: Executable | PreparedStatement, **values: Any
) -> list[R]:
    """Execute `statement` with the parameters in `values`. Convert each row to `record_type`."""
    rows: Sequence[object]
    if isinstance(statement, PreparedStatement):
        rows = statement.fetch_rows(conn, values)
    else:
        rows = conn.execute(statement, values).all()
    return [msgspec.convert(row, record_type, from_attributes=True) for row in rows]


def fetch_one[R: msgspec.Struct](
    conn: Connection, record_type: type[R], statement: Executable | PreparedStatement, **values: Any
) -> R | None:
    """Return the first record that `fetch_all` would return, or None if there is no row."""
    records = fetch_all(conn, record_type, statement, **values)
    return records[0] if records else None


def insert_row(conn: Connection, table: Table, row: dict[str, Any]) -> None:
    """Insert `row`, a dict by column key, with a prepared statement."""
    _prepare_insert(table).execute_write(conn, row)


def insert_record_if_absent(
    conn: Connection, table: Table, record: msgspec.Struct, **derived_values: object
) -> bool:
    """Insert `record` with a prepared statement. Return False if a unique key conflicts."""
    statement = _prepare_insert_if_absent(table, conn.dialect.name)
    return statement.execute_write(conn, msgspec.structs.asdict(record) | derived_values) == 1


def insert_record(conn: Connection, table: Table, record: msgspec.Struct) -> None:
    """Insert `record` with a prepared statement."""
    insert_row(conn, table, msgspec.structs.asdict(record))


@cache
def _prepare_insert(table: Table) -> PreparedStatement:
    return PreparedStatement(table.insert().inline())


@cache
def _prepare_insert_if_absent(table: Table, dialect_name: str) -> PreparedStatement:
    return PreparedStatement(
        build_dialect_insert(table, dialect_name).on_conflict_do_nothing().inline()
    )


def build_upsert(conn: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT for the dialect of `conn`, which supports ON CONFLICT clauses."""
    return build_dialect_insert(table, conn.dialect.name)


def build_dialect_insert(table: Table, dialect_name: str) -> postgresql.Insert | sqlite.Insert:
    # Import only the dialect that is in use.
    module = importlib.import_module(f"sqlalchemy.dialects.{dialect_name}")
    return module.insert(table)  # type: ignore[no-any-return]
