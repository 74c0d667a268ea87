"""The monitoring endpoints: /healthz, /readyz and /metrics."""

import hmac
import os
from collections.abc import Iterator
from functools import partial
from urllib.parse import urlsplit
from wsgiref.types import WSGIEnvironment

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from authz.common.clock import MINUTE, Clock
from authz.common.concurrency import CooperativeThreadPool, ensure_async
from authz.common.encoding import hash_sha256
from authz.errors import ServiceUnavailableError
from authz.server.admin.activity.calls import ActivityQueries, ReportingState
from authz.server.container import Container
from authz.server.store.database import Database
from authz.server.store.tables import audit, signing_keys
from authz.server.store.write_probe import WriteProbe
from authz.server.wsgi import metrics
from authz.server.wsgi.endpoint import Endpoint, EndpointResponse
from authz.server.wsgi.errors import OAuthRequestError

# A scrape reads the files of all workers.
_METRICS_POOL = CooperativeThreadPool("the metrics", max_threads=1, max_queued=16, timeout=10)


def build_monitoring_routes(container: Container) -> dict[str, Endpoint]:
    """Return the monitoring endpoints by path.

    Each endpoint is served at the root path, for health probes, and under the issuer's path, for
    requests that pass through a reverse proxy.
    """
    write_probe = WriteProbe(container.db)
    return {
        f"{prefix}/{name}": Endpoint(name, ("GET",), ensure_async(partial(handler, container)))
        for prefix in ("", urlsplit(container.settings.issuer).path)
        for name, handler in (
            ("healthz", _serve_liveness_probe),
            ("readyz", partial(_serve_readiness_probe, write_probe)),
            ("metrics", _serve_metrics),
        )
    }


def _serve_liveness_probe(container: Container, environ: WSGIEnvironment) -> EndpointResponse:
    """Return 200 without querying the database, because a restart cannot fix a database outage."""
    return EndpointResponse({"status": "ok"})


def _serve_readiness_probe(
    write_probe: WriteProbe, container: Container, environ: WSGIEnvironment
) -> EndpointResponse:
    """Return 200 if the keys can be loaded and decrypted, and the database commits a write."""
    with container.db.use_reserved_connections():
        container.key_ring.get_snapshot(force_refresh=True)
        container.secret_store.require_master_key()
    write_probe.require_writable()
    return EndpointResponse({"status": "ok"})


def _serve_metrics(container: Container, environ: WSGIEnvironment) -> EndpointResponse:
    expected_token = container.settings.metrics.token
    if expected_token is None:
        error_description = "Metrics are served once `token` is set in [metrics]."
        raise OAuthRequestError("not_found", "metrics_off", error_description, status=404)
    scheme, _, presented_token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    is_token_valid = hmac.compare_digest(
        hash_sha256(presented_token), hash_sha256(expected_token.get_secret_value())
    )
    if scheme.lower() != "bearer" or not is_token_valid:
        error = OAuthRequestError(
            "invalid_token", "metrics_token", "Send the metrics token.", status=401
        )
        error.extra_headers.append(("WWW-Authenticate", "Bearer"))
        raise error
    is_multiprocess = "PROMETHEUS_MULTIPROC_DIR" in os.environ
    collector = _AllWorkersCollector() if is_multiprocess else metrics.registry
    body = _METRICS_POOL.run_off_event_loop(generate_latest, collector) + generate_latest(
        _DatabaseCollector(container.db, container.activity_queries, container.clock)
    )
    return EndpointResponse(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _AllWorkersCollector(Collector):
    """Collects the `authz_*` metrics of all worker processes."""

    def collect(self) -> Iterator[Metric]:
        worker_metrics = MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
        return (metric for metric in worker_metrics if metric.name.startswith("authz_"))


class _DatabaseCollector(Collector):
    """Collects metrics from the database at each scrape, so all replicas report equal values."""

    def __init__(self, db: Database, activity_queries: ActivityQueries, clock: Clock) -> None:
        self._db = db
        self._activity_queries = activity_queries
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        db, now = self._db, self._clock()
        build_up_gauge = partial(
            GaugeMetricFamily, "authz_database_up", "Whether the database is reachable."
        )
        try:
            keys = db.run_query(signing_keys.list_published_keys, now)
            event_counts = db.run_query(audit.count_events_since, int(now) - 5 * MINUTE)
            reporting_states = self._activity_queries.list_reporting_states()
        except ServiceUnavailableError:
            yield build_up_gauge(0)
            return
        yield build_up_gauge(1)
        activated_at = max(key.activated_at or 0 for key in keys if key.state == "active")
        help_text = "Seconds since the active signing key was activated."
        yield GaugeMetricFamily("authz_signing_key_age_seconds", help_text, now - activated_at)
        help_text = "Audit log entries in the last five minutes."
        recent_events_gauge = GaugeMetricFamily(
            "authz_recent_audit_events", help_text, labels=["event"]
        )
        for event, count in event_counts.items():
            recent_events_gauge.add_metric([event], count)
        yield recent_events_gauge
        yield from _build_activity_metrics(reporting_states)


def _build_activity_metrics(states: list[ReportingState]) -> Iterator[Metric]:
    help_text = "The time of the last activity report, or 0."
    last_report_gauge = GaugeMetricFamily(
        "authz_activity_last_report_timestamp_seconds", help_text, labels=["resource"]
    )
    help_text = "Calls that guards discarded, or that exceeded the resource's quota."
    dropped_counter = CounterMetricFamily(
        "authz_activity_dropped_calls", help_text, labels=["resource"]
    )
    for state in states:
        last_report_gauge.add_metric([state.resource], state.reported_at or 0)
        dropped_counter.add_metric([state.resource], state.dropped_count)
    yield last_report_gauge
    yield dropped_counter
