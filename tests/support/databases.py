"""Temporary PostgreSQL clusters, PgBouncer, schema templates, and a reader of all rows."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from operator import itemgetter
from pathlib import Path

import psycopg
from sqlalchemy import NullPool, create_engine

from authz.server.store import dump
from authz.server.store.schema import load_table_metadata, migrate_schema
from tests.support.processes import Process, allocate_port
from tests.support.tools import require_program


class PostgresCluster:
    """A new cluster or, if `primary` is set, a streaming standby of that cluster."""

    def __init__(self, *, durable=False, primary=None):
        self._bin_directory = Path(require_program("initdb")).resolve().parent
        self._directory = Path(tempfile.mkdtemp(prefix="authz-postgres-"))
        # PostgreSQL cannot run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._directory, self._user)
        self.port = allocate_port()
        self._options = f"-p {self.port} -h 127.0.0.1 -k '' -N 300" + ("" if durable else " -F")
        self._database_indexes = itertools.count()
        if primary:
            source = primary.get_database_url("postgres")
            self.run_program("pg_basebackup", "-D", "data", "-d", source, "-R", "-N", "-c", "fast")
        else:
            self.run_program(
                "initdb", "-D", "data", "-U", "authz", "-A", "trust", "-E", "UTF8", "--no-sync"
            )
        self.start()

    def run_program(self, program, *arguments):
        command = [self._bin_directory / program, *arguments]
        result = subprocess.run(
            command,
            cwd=self._directory,
            user=self._user,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start(self):
        self.run_program("pg_ctl", "start", "-D", "data", "-l", "log", "-w", "-o", self._options)

    def stop(self, mode="fast"):
        self.run_program("pg_ctl", "stop", "-D", "data", "-w", "-m", mode)

    def promote(self):
        self.run_program("pg_ctl", "promote", "-D", "data", "-w")

    @contextmanager
    def freeze(self, *, postmaster=True, backends=True):
        """Stop the selected processes with SIGSTOP until the block exits."""
        postmaster_pid = int((self._directory / "data" / "postmaster.pid").read_text().split()[0])
        # The postmaster is stopped first, so that the list of its children is complete.
        os.kill(postmaster_pid, signal.SIGSTOP)
        children_path = Path(f"/proc/{postmaster_pid}/task/{postmaster_pid}/children")
        child_pids = [*map(int, children_path.read_text().split())] if backends else []
        try:
            _send_signal(child_pids, signal.SIGSTOP)
            if not postmaster:
                os.kill(postmaster_pid, signal.SIGCONT)
            yield
        finally:
            _send_signal([*child_pids, postmaster_pid], signal.SIGCONT)

    def get_database_url(self, name):
        return f"postgresql://authz@127.0.0.1:{self.port}/{name}"

    def create_database(self, template_url=None):
        """Create a database and return its URL.

        The database is empty, or is a copy of `template_url`, which must have no open connections.
        """
        name = f"test{next(self._database_indexes)}"
        template = template_url.rpartition("/")[2] if template_url else "template1"
        self.execute_statement(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return self.get_database_url(name)

    @cached_property
    def schema_template_url(self):
        """The URL of a database that has the current schema and no rows."""
        url = self.create_database()
        _create_schema(url)
        return url

    def drop_database(self, url):
        self.execute_statement(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute_statement(self, statement):
        """Execute `statement` in the `postgres` database, and return its rows, if it has any."""
        with psycopg.connect(self.get_database_url("postgres"), autocommit=True) as conn:
            cursor = conn.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def close(self):
        if (self._directory / "data" / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._directory)


def _create_schema(url):
    with create_engine(url, poolclass=NullPool).begin() as conn:
        migrate_schema(conn)


@cache
def build_sqlite_template():
    """Return the contents of an SQLite database file that has the current schema and no rows."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "template.db")
        _create_schema(f"sqlite:///{path}")
        return path.read_bytes()


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


@contextmanager
def run_pgbouncer(cluster, **settings):
    """Run PgBouncer in transaction mode. Yield a function that redirects a database URL to it."""
    port = allocate_port()
    settings |= {
        "pool_mode": "transaction",
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "any",
    }
    if os.geteuid() == 0:
        settings["user"] = "nobody"
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config_file:
        config_file.write(f"[databases]\n* = host=127.0.0.1 port={cluster.port} user=authz\n")
        config_file.write("[pgbouncer]\n")
        config_file.writelines(f"{name} = {value}\n" for name, value in settings.items())
        config_file.flush()
        with Process(require_program("pgbouncer"), config_file.name, port=port):
            yield lambda url: url.replace(f":{cluster.port}/", f":{port}/")


def read_all_rows(db):
    """Return the rows of each table by table name, sorted by primary key."""
    tables = load_table_metadata().tables
    rows_by_table = {name: [] for name in tables}
    with db.open_snapshot() as conn:
        for batch in dump.dump_rows(conn):
            rows_by_table[batch.table] += [
                dict(zip(batch.columns, row, strict=True)) for row in batch.values
            ]
    return {
        name: sorted(rows, key=itemgetter(*(column.name for column in tables[name].primary_key)))
        for name, rows in rows_by_table.items()
    }
