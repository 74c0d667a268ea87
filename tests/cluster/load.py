"""Clients that generate background load while a test restarts or reconfigures the servers."""

import json
import threading
from contextlib import contextmanager

import httpx2

from tests.support.processes import wait_until


class LoadGenerator:
    """Runs each step in a loop on a separate thread. An exception in a step fails the test."""

    def __init__(self, *steps):
        self._stop_event = threading.Event()
        self._errors = []
        self._iteration_counts = [0] * len(steps)
        self._threads = [
            threading.Thread(target=self._run_step, args=(index, step))
            for index, step in enumerate(steps)
        ]

    def _run_step(self, step_index, step):
        try:
            while not self._stop_event.wait(0.02):
                step()
                self._iteration_counts[step_index] += 1
        except Exception as error:
            self._errors.append(error)

    def wait_for_iterations(self, iteration_count=3):
        """Wait until every step has run `iteration_count` more times."""
        target_counts = [count + iteration_count for count in self._iteration_counts]
        wait_until(
            lambda: (
                self._errors
                or all(map(int.__ge__, self._iteration_counts, target_counts, strict=True))
            ),
            90,
        )
        if self._errors:
            raise self._errors[0]

    @contextmanager
    def run_in_background(self):
        for thread in self._threads:
            thread.start()
        try:
            self.wait_for_iterations()
            yield self
            self.wait_for_iterations()
        finally:
            self._stop_event.set()
            for thread in self._threads:
                thread.join()


class TokenRefresher:
    """Obtains a grant and stores the tokens of the most recent successful refresh."""

    def __init__(self, client):
        self.client, self.tokens = client, client.obtain_tokens()

    def refresh_tokens(self):
        response = self.client.refresh_tokens(self.tokens)
        assert response.status == 200, response
        self.tokens = response

    def refresh_if_available(self):
        """Refresh the tokens if the server is available. An outage must not revoke the grant."""
        response = send_if_available(lambda: self.client.refresh_tokens(self.tokens))
        if response is not None:
            assert response.status == 200, response
            self.tokens = response


def send_if_available(send_request):
    """Return the response of `send_request`, or None on a transport error, a 502 or a 503."""
    try:
        response = send_request()
    except httpx2.TransportError:
        return None
    except json.JSONDecodeError as error:
        assert "502 Bad Gateway" in error.doc  # noqa: PT017
        return None
    return None if response.status == 503 else response


class GrantRevoker:
    """Revokes grants sequentially and records the tokens of each acknowledged revocation."""

    def __init__(self, client, grant_count):
        self._client = client
        self._pending_tokens = [client.obtain_tokens() for _ in range(grant_count)]
        self.revoked_tokens = []
        self.revocation_limit = 0

    def revoke_next_grant(self):
        if len(self.revoked_tokens) < self.revocation_limit and self._pending_tokens:
            response = send_if_available(
                lambda: self._client.revoke_token(self._pending_tokens[-1]["refresh_token"])
            )
            if response is not None:
                assert response.status == 200, response
                self.revoked_tokens.append(self._pending_tokens.pop())

    def wait_for_revocations(self, count):
        """Wait until `count` more revocations are acknowledged. Later revocations keep running."""
        target_count = len(self.revoked_tokens) + count
        self.revocation_limit = target_count + 2
        wait_until(lambda: len(self.revoked_tokens) >= target_count, 90)
