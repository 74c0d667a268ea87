"""Heartbeats of the server processes, from which maintenance operations detect running replicas."""

import os
import socket

from authz.common.clock import MINUTE, Clock
from authz.errors import ConflictError
from authz.server.keys.master import MasterKeyStore
from authz.server.store.database import Connection, Database
from authz.server.store.tables import replicas
from authz.server.store.tables.replicas import Replica

# Each replica sends a heartbeat once a minute.
HEARTBEAT_TTL = 3 * MINUTE


class ReplicaRegistry:
    """Registers this process as a replica, and lists the running replicas."""

    def __init__(self, db: Database, master_key_store: MasterKeyStore, clock: Clock) -> None:
        self._db = db
        self._master_key_store = master_key_store
        self._clock = clock

    def send_heartbeat(self) -> None:
        replica = Replica(
            host=socket.gethostname(),
            pid=os.getpid(),
            key_file=str(self._master_key_store.path.resolve())
            if self._master_key_store.path
            else None,
            master_ids=tuple(self._master_key_store.read_keys()),
            expires_at=int(self._clock()) + HEARTBEAT_TTL,
        )
        self._db.run_transaction(replicas.upsert_replica, replica)

    def deregister_replica(self) -> None:
        self._db.run_transaction(replicas.delete_replica, socket.gethostname(), os.getpid())

    def list_running_replicas(self) -> list[Replica]:
        return self._db.run_query(_load_running_replicas, self._clock())


def require_replicas_stopped(conn: Connection, now: float) -> None:
    """Raise ConflictError if a replica is running.

    The caches and in-progress requests of a running replica depend on the current data.
    """
    if running_replicas := _load_running_replicas(conn, now):
        raise ConflictError(
            f"authz is still running on {format_replica_names(running_replicas)}. "
            "Stop the server, then retry. "
            "The heartbeat of a replica killed on another host expires after three minutes."
        )


def _load_running_replicas(conn: Connection, now: float) -> list[Replica]:
    reported_replicas = replicas.list_active_replicas(conn, now)
    return [
        replica
        for replica in reported_replicas
        if not is_local_replica(replica) or _is_process_running(replica.pid)
    ]


def is_local_replica(replica: Replica) -> bool:
    return replica.host == socket.gethostname()


def format_replica_names(listed_replicas: list[Replica]) -> str:
    names = [f"{replica.host} (process {replica.pid})" for replica in listed_replicas]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
