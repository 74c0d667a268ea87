"""Storage of the reports of many guards in shared transactions."""

import time
from collections.abc import Iterator, Sequence

from authz.common.batching import Batcher
from authz.common.clock import Clock
from authz.common.concurrency import CooperativeThreadPool, sleep
from authz.protocol.activity import MAX_REPORT_BYTES
from authz.server.settings.activity import ActivitySettings
from authz.server.store.activity.ingestion import ReceivedReport, store_reports
from authz.server.store.database import Database
from authz.server.wsgi.metrics import ACTIVITY_CALL_COUNTER

# Seconds for which a small report waits for others. A transaction's cost depends mostly on the
# index pages that it modifies, and the reports that arrive together share those pages.
BATCH_DELAY = 0.4
# Seconds without that delay, after a delayed report was alone in its batch.
DELAY_SUSPENSION = 5
# The limit keeps a transaction short, because tokens need the same write lock on SQLite.
MAX_CALLS_PER_TRANSACTION = 1024
_POLL_INTERVAL = 0.01

# With one thread, reports occupy one connection. Beyond the queue or the timeout, the response has
# status 503.
_REPORT_POOL = CooperativeThreadPool("the activity log", max_threads=1, max_queued=64, timeout=4)


class ReportWriter:
    def __init__(self, db: Database, clock: Clock, settings: ActivitySettings) -> None:
        self._db = db
        self._clock = clock
        self._settings = settings
        self._small_report_batcher = Batcher(self._store_batch, self._wait_for_more_reports)
        # The sender of a full report has more calls to send, so it waits only for a busy writer.
        self._full_report_batcher = Batcher(self._store_batch, self._wait_for_idle_writer)
        self._is_writing = False
        self._delay_resumes_at = time.monotonic() + DELAY_SUSPENSION

    def store_report(self, report: ReceivedReport) -> None:
        """Return after the commit of `report`."""
        is_full = report.byte_count > MAX_REPORT_BYTES // 2
        batcher = self._full_report_batcher if is_full else self._small_report_batcher
        batcher.process_item(report, delay=True)

    def _wait_for_more_reports(self, reports: Sequence[object], _previous_batch_size: int) -> None:
        if time.monotonic() >= self._delay_resumes_at:
            sleep(BATCH_DELAY)
            if len(reports) == 1:
                self._delay_resumes_at = time.monotonic() + DELAY_SUSPENSION

    def _wait_for_idle_writer(self, _reports: Sequence[object], _previous_batch_size: int) -> None:
        deadline = time.monotonic() + BATCH_DELAY
        while self._is_writing and time.monotonic() < deadline:
            sleep(_POLL_INTERVAL)

    def _store_batch(self, reports: list[ReceivedReport]) -> list[None]:
        self._is_writing = True
        try:
            _REPORT_POOL.run(self._commit_reports, reports)
        finally:
            self._is_writing = False
        return [None] * len(reports)

    def _commit_reports(self, reports: list[ReceivedReport]) -> None:
        for chunk in _split_reports(reports):
            call_count = self._db.run_transaction(
                store_reports,
                chunk,
                int(self._clock() * 1000),
                retains_calls=self._settings.retention_days > 0,
                max_bytes_per_hour=self._settings.max_megabytes_per_hour * 10**6,
            )
            ACTIVITY_CALL_COUNTER.inc(call_count)


def _split_reports(reports: list[ReceivedReport]) -> Iterator[list[ReceivedReport]]:
    chunk: list[ReceivedReport] = []
    call_count = 0
    for report in reports:
        call_count += len(report.times)
        if chunk and call_count > MAX_CALLS_PER_TRANSACTION:
            yield chunk
            chunk, call_count = [], len(report.times)
        chunk.append(report)
    yield chunk
