"""Load generation: wrk runs on one core and the server on another, connected over loopback."""

import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from tests.support.tools import require_program

CONNECTION_COUNT = 16
SERVER_CORE, *_, LOAD_CORE = sorted(os.sched_getaffinity(0))

ACCESS_TOKEN_PATTERN = '"access_token": ?"([%w_%-]+%.[%w_%-]+%.[%w_%-]+)"'


@dataclass(frozen=True)
class LoadRequest:
    method: str
    path: str
    headers: Mapping[str, str] = field(default_factory=dict)
    body: str | None = None


def build_get_request(url: str, headers: Mapping[str, str] | None = None) -> LoadRequest:
    return LoadRequest("GET", urlsplit(url)._replace(scheme="", netloc="").geturl(), headers or {})


def build_form_request(
    url: str, headers: Mapping[str, str] | None = None, **fields: str
) -> LoadRequest:
    headers = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
    return LoadRequest("POST", urlsplit(url).path, headers, urlencode(fields))


@dataclass(frozen=True)
class LoadPlan:
    """The requests to send and the criteria for a valid response. load.lua reads these fields.

    Patterns use Lua syntax. The placeholder COUNTER in a request is replaced with a seven-digit
    number that increases with each request.
    """

    port: int
    requests: Sequence[LoadRequest]
    expected_pattern: str = ACCESS_TOKEN_PATTERN
    # Count a response as invalid if its match is a duplicate, such as a reused token.
    unique_matches: bool = True
    expected_status: int = 200
    # Each of `requests` is valid only once, and is sent before the first follow-up request.
    single_use: bool = False
    # A match of `follow_up_pattern` queues `follow_up_request`, with VALUE replaced by the match.
    follow_up_pattern: str | None = None
    follow_up_request: LoadRequest | None = None


@dataclass(frozen=True)
class LoadResult:
    requests_per_second: float
    median_latency_ms: float
    sample_match: str


@dataclass(frozen=True)
class Schedule:
    """The number of rounds, and the duration of each server's run in a round."""

    rounds: int = 5
    seconds: int = 3
    # With a shorter warm-up for the JIT compiler, Node's measured throughput is about 20% lower.
    jit_warm_up_seconds: int = 15


@contextmanager
def pin_to_core(core: int) -> Iterator[None]:
    """Set the CPU affinity to `core`. Processes started in the block keep that affinity."""
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_affinity)


def run_load(plan: LoadPlan, seconds: int, connection_count: int = CONNECTION_COUNT) -> LoadResult:
    """Run wrk with `plan` for `seconds`.

    Raise `SystemExit` if any response is invalid, or if no response is received.
    """
    script_path = Path(__file__).with_suffix(".lua")
    with tempfile.NamedTemporaryFile("w") as plan_file, pin_to_core(LOAD_CORE):
        plan_file.write(_serialize_plan(plan))
        plan_file.flush()
        options = f"-t1 -c{connection_count} -d{seconds}s --timeout 30s".split()
        url = f"http://127.0.0.1:{plan.port}"
        output = subprocess.check_output(
            [require_program("wrk"), *options, "-s", script_path, url, "--", plan_file.name]
        )
    summary = json.loads(output.splitlines()[-1])
    if summary["invalid_count"] or not summary["valid_count"]:
        raise SystemExit(f"Expected only valid responses, but wrk reported {summary}")
    return LoadResult(
        summary["valid_count"] / summary["seconds"], summary["median_ms"], summary["sample"]
    )


def _serialize_plan(plan: LoadPlan) -> str:
    # LuaJIT limits a function to 65,536 constants, so each request is built by its own function.
    statements = "".join(
        f"requests[#requests+1]=(function() return {_format_lua(asdict(request))} end)()\n"
        for request in plan.requests
    )
    table = _format_lua(asdict(plan) | {"requests": {}})
    return f"local plan={table} local requests=plan.requests\n{statements}return plan"


def _format_lua(value: object) -> str:
    if isinstance(value, dict):
        entries = (f"[{_format_lua(key)}]={_format_lua(item)}" for key, item in value.items())
        return "{" + ",".join(entries) + "}"
    return "nil" if value is None else json.dumps(value)


def run_interleaved_plans(
    plan_factories: Mapping[str, Callable[[], LoadPlan]],
    schedule: Schedule,
    jit_plan_names: Sequence[str] = (),
) -> dict[str, list[LoadResult]]:
    """Run every plan once per round, so that drift in CPU speed affects all plans equally.

    Plans named in `jit_plan_names` warm up for `schedule.jit_warm_up_seconds`, and other plans
    for one second. Return each plan's results by name.
    """
    for name, build_plan in plan_factories.items():
        run_load(build_plan(), schedule.jit_warm_up_seconds if name in jit_plan_names else 1)
    results: dict[str, list[LoadResult]] = {name: [] for name in plan_factories}
    for _ in range(schedule.rounds):
        for name, build_plan in plan_factories.items():
            results[name].append(run_load(build_plan(), schedule.seconds))
    return results


def format_rate(results: Sequence[LoadResult]) -> str:
    return f"{statistics.median(result.requests_per_second for result in results):,.0f}/s"


def print_comparison(
    label: str, results: Sequence[LoadResult], baseline_results: Sequence[LoadResult]
) -> None:
    ratios = [
        result.requests_per_second / baseline.requests_per_second
        for result, baseline in zip(results, baseline_results, strict=True)
    ]
    rates = f"{format_rate(results):>10}{format_rate(baseline_results):>10}"
    ratio_summary = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{label:<58}{rates}  {ratio_summary}", flush=True)
