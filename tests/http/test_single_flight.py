import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from authz.http.single_flight import (
    MAX_CONCURRENT_FETCHES,
    MAX_CONCURRENT_FETCHES_PER_HOST,
    MAX_WAITING_REQUESTS,
    FetchLimitError,
    SingleFlight,
)
from tests.support.processes import wait_until


class BlockedFetches:
    """Starts fetches that block until `released` is set at the end of the test."""

    def __init__(self, executor):
        self.single_flight, self.executor, self.released = (
            SingleFlight(),
            executor,
            threading.Event(),
        )
        self.waiters = []

    def start_blocked_fetch(self, host, pool="a", rate_limit_key="default-caller"):
        started = threading.Event()

        def block_until_released():
            started.set()
            self.released.wait()

        fetch_key = len(self.waiters)
        options = {"pool": pool, "host": host, "rate_limit_key": rate_limit_key}
        self.waiters.append(
            self.executor.submit(
                self.single_flight.run_or_join, fetch_key, block_until_released, **options
            )
        )
        assert started.wait(30)

    def run_fetch(self, pool="a", host="quick.example", fetch=lambda: "result"):
        return self.single_flight.run_or_join(
            "quick", fetch, pool=pool, host=host, rate_limit_key="default-caller"
        )


@pytest.fixture
def blocked_fetches():
    with ThreadPoolExecutor(2 * MAX_WAITING_REQUESTS) as executor:
        blocked_fetches = BlockedFetches(executor)
        yield blocked_fetches
        blocked_fetches.released.set()


def test_per_host_limit_does_not_affect_other_hosts_or_pools(blocked_fetches):
    for _ in range(MAX_CONCURRENT_FETCHES_PER_HOST):
        blocked_fetches.start_blocked_fetch("slow.example")

    with pytest.raises(FetchLimitError, match=r"concurrent fetches from slow\.example"):
        blocked_fetches.run_fetch(host="slow.example")
    assert (
        blocked_fetches.run_fetch()
        == blocked_fetches.run_fetch(pool="b", host="slow.example")
        == "result"
    )


def test_full_queue_evicts_oldest_waiter(blocked_fetches):
    for index in range(MAX_WAITING_REQUESTS):
        blocked_fetches.start_blocked_fetch(f"slow{index}.example")

    assert blocked_fetches.run_fetch() == "result"
    assert isinstance(blocked_fetches.waiters[0].exception(30), FetchLimitError)
    assert not any(waiter.done() for waiter in blocked_fetches.waiters[1:])


@pytest.mark.parametrize("caller_options", [{"pool": "b"}, {"rate_limit_key": "other-caller"}])
def test_excess_requests_do_not_evict_waiter_of_other_caller_or_pool(
    blocked_fetches, caller_options
):
    blocked_fetches.start_blocked_fetch("other.example", **caller_options)
    for index in range(2 * MAX_WAITING_REQUESTS):
        blocked_fetches.start_blocked_fetch(f"slow{index}.example")

    wait_until(
        lambda: sum(not waiter.done() for waiter in blocked_fetches.waiters) == MAX_WAITING_REQUESTS
    )
    assert not blocked_fetches.waiters[0].done()


def test_waiters_on_shared_fetch_do_not_evict_other_waiters(blocked_fetches):
    blocked_fetches.start_blocked_fetch("other.example")

    joined_waiters = [
        blocked_fetches.executor.submit(
            blocked_fetches.run_fetch, fetch=blocked_fetches.released.wait
        )
        for _ in range(2 * MAX_WAITING_REQUESTS)
    ]

    wait_until(
        lambda: sum(not waiter.done() for waiter in joined_waiters) <= MAX_WAITING_REQUESTS - 1
    )
    assert not blocked_fetches.waiters[0].done()


def test_full_pool_rejects_fetch_immediately_and_other_pool_stays_available(blocked_fetches):
    for index in range(MAX_CONCURRENT_FETCHES):
        blocked_fetches.start_blocked_fetch(f"slow{index}.example")

    wait_until(
        lambda: sum(not waiter.done() for waiter in blocked_fetches.waiters) == MAX_WAITING_REQUESTS
    )
    with pytest.raises(FetchLimitError, match=f"{MAX_CONCURRENT_FETCHES} in total"):
        blocked_fetches.run_fetch()
    assert blocked_fetches.run_fetch(pool="b") == "result"


def test_failed_fetch_releases_slot_and_is_not_cached(blocked_fetches):
    for _ in range(MAX_CONCURRENT_FETCHES_PER_HOST + 1):
        with pytest.raises(ZeroDivisionError):
            blocked_fetches.run_fetch(fetch=lambda: 1 / 0)

    assert blocked_fetches.run_fetch() == "result"
