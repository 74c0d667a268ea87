"""Callbacks that reset an object's state in a forked child process.

A child inherits its parent's locks and sockets, but not the threads that use them.
"""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

_callbacks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def register_fork_callback[T](owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in every child process, until `owner` is garbage collected."""
    _callbacks[owner] = reset


def _run_reset_callbacks() -> None:
    for owner, reset in list(_callbacks.items()):
        reset(owner)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_run_reset_callbacks)
