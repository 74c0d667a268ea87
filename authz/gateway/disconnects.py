"""Cancels a proxied request when its client disconnects."""

import asyncio

from authz.gateway.timers import get_timer_queue
from authz.guard.middleware.asgi_stream import Receive

# Most responses finish within this many seconds, and avoid the cost of a watcher task.
_WATCH_DELAY = 0.05


class DisconnectWatcher:
    """A context manager that cancels its block, without an error, when the client disconnects."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._watch_task: asyncio.Task[None] | None = None
        self._has_disconnected = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._timer_queue = get_timer_queue(task.get_loop(), _WATCH_DELAY)
        self._timer_queue.add_callback(self._start_watch_task)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> bool:
        self._timer_queue.discard_callback(self._start_watch_task)
        if self._watch_task:
            self._watch_task.cancel()
        is_only_cancellation = self._has_disconnected and self._task.uncancel() == 0
        # A cancelled task stores its exception, whose traceback references this object. That cycle
        # would keep the request's buffers in memory until the cyclic garbage collector runs.
        del self._task, self._watch_task
        return is_only_cancellation and error_type is asyncio.CancelledError

    def _start_watch_task(self) -> None:
        self._watch_task = asyncio.create_task(self._cancel_on_disconnect())

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._has_disconnected = self._task.cancel()
