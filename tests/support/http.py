"""An HTTP client factory and a helper for concurrent requests."""

import functools
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2


@functools.cache
def _get_empty_ssl_context():
    # Loading the system CA certificates for every client would dominate test duration.
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def create_http_client(**options):
    return httpx2.Client(
        **{"verify": _get_empty_ssl_context(), "timeout": 60, "trust_env": False} | options
    )


def run_concurrently(thread_count, action):
    """Call `action(index)` in `thread_count` concurrent threads, and return the results."""
    barrier = threading.Barrier(thread_count)

    def run_action(index):
        barrier.wait()
        return action(index)

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(run_action, range(thread_count)))
