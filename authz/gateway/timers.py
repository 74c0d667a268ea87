"""Timers that are almost always cancelled, at a fraction of the cost of `loop.call_later`."""

import asyncio
import functools
from collections.abc import Callable
from contextvars import Context
from itertools import takewhile


class TimerQueue:
    """Runs each callback `delay` seconds after it was added, with one timer of `loop`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, delay: float) -> None:
        self._loop, self._delay = loop, delay
        # The delay is constant, so the insertion order is the order of the deadlines.
        self._deadlines: dict[Callable[[], None], float] = {}
        self._has_timer = False

    def add_callback(self, callback: Callable[[], None]) -> None:
        """Schedule `callback`, which must not be in the queue and must not raise an exception."""
        self._deadlines[callback] = self._loop.time() + self._delay
        if not self._has_timer:
            self._start_timer()

    def discard_callback(self, callback: Callable[[], None]) -> None:
        self._deadlines.pop(callback, None)

    def _start_timer(self) -> None:
        self._has_timer = True
        # A copy of the current context would keep one request's caller in memory.
        deadline = next(iter(self._deadlines.values()))
        self._loop.call_at(deadline, self._run_due_callbacks, context=Context())

    def _run_due_callbacks(self) -> None:
        deadlines, now = self._deadlines, self._loop.time()
        for callback in list(takewhile(lambda key: deadlines[key] <= now, deadlines)):
            if deadlines.pop(callback, None) is not None:
                callback()
        self._has_timer = False
        if deadlines:
            self._start_timer()


@functools.lru_cache(64)
def get_timer_queue(loop: asyncio.AbstractEventLoop, delay: float) -> TimerQueue:
    return TimerQueue(loop, delay)
