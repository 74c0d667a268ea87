"""Performance with a large database compared with an empty database, on SQLite and PostgreSQL."""

import math
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

from authz.server.maintenance.periodic import PURGE_GRACE_PERIOD
from authz.server.store.tables.grants import grants
from benchmarks.dataset import LARGEST_CLIENT_ID, Dataset
from benchmarks.footprint import print_duration, print_worker_memory
from benchmarks.load import (
    LOAD_CORE,
    LoadPlan,
    Schedule,
    pin_to_core,
    print_comparison,
    run_interleaved_plans,
    run_load,
)
from benchmarks.server import BenchmarkServer, run_server
from tests.support.auth_server import FILES_RESOURCE
from tests.support.databases import PostgresCluster
from tests.support.processes import allocate_port

CLI_COMMANDS = ["grants list", "clients list", "users list", "audit"]
# A filter that matches no rows is the worst case.
CONSOLE_PATHS = [
    "",
    "/clients",
    "/clients?q=zzz",
    "/clients?q=%C3%A9",
    "/clients?show=blocked",
    "/users",
    "/users?q=zzz",
    "/users?q=user+7",
    "/users/show?id=user7",
    "/groups",
    "/grants",
    "/grants?user=user7",
    f"/grants?client={LARGEST_CLIENT_ID}",
    f"/grants?resource={FILES_RESOURCE}",
    "/audit",
    "/audit?event=zzz",
    "/audit?actor=user7",
    "/audit?client=app+777",
    "/audit?since=0s",
    "/audit?until=2000-01-01",
]
EXPIRED_GRANT_COUNT = 5000
# This value must exceed the number of refresh requests that the server handles in one second.
MAX_REFRESHES_PER_SECOND = 5000
UNCACHED_SCHEDULE = Schedule(rounds=2, seconds=1)


def send_all_requests(plan: LoadPlan) -> None:
    """Run `plan` long enough to send each of its requests at least once."""
    run_load(plan, math.ceil(1.5 * len(plan.requests) / run_load(plan, 1).requests_per_second))


def get_refreshes_per_plan(dataset: Dataset, schedule: Schedule) -> int:
    """Return the size of a refresh plan, limited so that the plans never share a grant."""
    # Each schedule uses one plan for its warm-up and one plan per round.
    plan_count = (1 + UNCACHED_SCHEDULE.rounds) + (1 + schedule.rounds)
    return min(
        MAX_REFRESHES_PER_SECOND * schedule.seconds, dataset.active_grant_count // plan_count
    )


def compare_request_rates(
    dataset: Dataset, empty_server: BenchmarkServer, schedule: Schedule
) -> None:
    full_server = dataset.server
    for label, build_full_plan, build_empty_plan in (
        (
            "Client credentials",
            full_server.build_client_credentials_plan,
            empty_server.build_client_credentials_plan,
        ),
        ("Refresh", full_server.build_refresh_plan, empty_server.build_refresh_plan),
    ):
        results = run_interleaved_plans(
            {"full": build_full_plan, "empty": build_empty_plan}, schedule
        )
        print_comparison(f"  {label}, one client", *results.values())
    for label, build_full_plan, build_empty_plan, build_warm_up_plan in (
        (
            "Client credentials",
            dataset.build_client_credentials_plan,
            empty_server.build_client_credentials_plan,
            dataset.build_client_credentials_plan,
        ),
        (
            "Refresh",
            partial(dataset.build_refresh_plan, get_refreshes_per_plan(dataset, schedule)),
            empty_server.build_refresh_plan,
            dataset.build_cimd_warm_up_plan,
        ),
    ):
        plan_factories = {"full": build_full_plan, "empty": build_empty_plan}
        results = run_interleaved_plans(plan_factories, UNCACHED_SCHEDULE)
        print_comparison(f"  {label}, uncached clients", *results.values())
        send_all_requests(build_warm_up_plan())
        results = run_interleaved_plans(plan_factories, schedule)
        print_comparison(f"  {label}, all active clients", *results.values())
    print_worker_memory("  Worker memory", full_server)


def measure_commands(server: BenchmarkServer) -> None:
    for command in CLI_COMMANDS:
        run_command = partial(
            subprocess.check_output,
            [sys.executable, "-m", "authz", *command.split()],
            cwd=server.auth_server.directory,
            stderr=subprocess.DEVNULL,
        )
        print_duration(f"  authz {command}", run_command)
    print_duration(
        "  authz serve, until the first response",
        lambda: server.auth_server.start_process(port=allocate_port()).popen.terminate(),
    )


def measure_pages(server: BenchmarkServer) -> None:
    def open_page(path: str) -> None:
        url = f"{server.auth_server.issuer}/console{path}"
        assert server.app_client.get_browser().open_page(url).status == 200, url

    for path in CONSOLE_PATHS:
        print_duration(f"  /console{path}", partial(open_page, path), round_count=3)


def measure_purges(server: BenchmarkServer) -> None:
    container = server.auth_server.container
    run_maintenance = container.periodic_maintenance.run_tasks
    print_duration("  Purge with no expired rows", run_maintenance)
    grant_ids = (
        grants.select()
        .with_only_columns(grants.c.id)
        .order_by("min_expires_at")
        .limit(EXPIRED_GRANT_COUNT)
    )
    expires_at = int(time.time()) - 2 * PURGE_GRACE_PERIOD
    expire_statement = (
        grants.update()
        .where(grants.c.id.in_(grant_ids))
        .values(expires_at=expires_at, min_expires_at=expires_at)
    )
    container.db.run_transaction(lambda conn: conn.execute(expire_statement))
    label = f"  Purge of {EXPIRED_GRANT_COUNT:,} grants, idle 75% of the time"
    print_duration(label, run_maintenance, round_count=1)


def main(schedule: Schedule, grant_count: int) -> None:
    for backend in "SQLite", "PostgreSQL":
        with ExitStack() as cleanup:
            server_settings: list[dict[str, str]] = [{}, {}]
            if backend == "PostgreSQL":
                with pin_to_core(LOAD_CORE):
                    cluster = PostgresCluster(durable=True)
                cleanup.callback(cluster.close)
                server_settings = [{"database": cluster.create_database()} for _ in server_settings]
            full_server, empty_server = (
                cleanup.enter_context(run_server(**settings)) for settings in server_settings
            )
            dataset = Dataset(full_server, grant_count)
            dataset.populate_database()
            print(f"{f'{backend}, {grant_count:,} grants':<58}{'full':>10}{'empty':>10}")
            compare_request_rates(dataset, empty_server, schedule)
            measure_commands(full_server)
            measure_pages(full_server)
            measure_purges(full_server)
