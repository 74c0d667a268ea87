"""The activity endpoint, which guards call. `authz.protocol.activity` defines the protocol."""

from wsgiref.types import WSGIEnvironment

from authz.common.clock import Clock
from authz.server.activity.export import ActivityExporter
from authz.server.activity.export_queue import ExportQueue
from authz.server.activity.reports import compute_call_times, parse_report
from authz.server.activity.writer import ReportWriter
from authz.server.clients.client import Client
from authz.server.oauth.client_auth import ClientAuthenticator, require_served_resource
from authz.server.oauth.request import OAuthRequest, RequestParameters
from authz.server.settings import Settings
from authz.server.store.activity.ingestion import ReceivedReport
from authz.server.store.database import Database
from authz.server.wsgi.endpoint import EndpointResponse, read_body
from authz.server.wsgi.errors import build_invalid_request_error

ACTIVITY_API_PATH = "/activity-api"


def authenticate_reporter(
    authenticator: ClientAuthenticator, endpoint_url: str, environ: WSGIEnvironment
) -> Client:
    """Return the MCP server's client that the Authorization header authenticates."""
    request = OAuthRequest(
        endpoint_url,
        RequestParameters(""),
        headers={"Authorization": environ.get("HTTP_AUTHORIZATION")},
        ip_address=environ.get("REMOTE_ADDR"),
    )
    return authenticator.authenticate_mcp_server(request)


class ActivityEndpoint:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        client_authenticator: ClientAuthenticator,
        clock: Clock,
    ) -> None:
        self._url = settings.issuer + ACTIVITY_API_PATH
        retains_calls = settings.activity.retention_days > 0
        self._writer = ReportWriter(db, clock, settings.activity)
        self._client_authenticator = client_authenticator
        self._clock = clock
        otlp_url = settings.activity.otlp_url
        self._exporter = ActivityExporter(otlp_url, settings, clock) if otlp_url else None
        self._export_queue = (
            ExportQueue(self._exporter) if self._exporter and retains_calls else None
        )

    def handle_request(self, environ: WSGIEnvironment) -> EndpointResponse:
        body = read_body(environ)
        client = authenticate_reporter(self._client_authenticator, self._url, environ)
        try:
            report = parse_report(body)
        except ValueError as error:
            raise build_invalid_request_error(
                "bad_report", f"The report is invalid: {error}. Nothing was stored."
            ) from None
        require_served_resource(client, report.resource)
        times = compute_call_times(report.calls, self._clock())
        self._writer.store_report(ReceivedReport(client.id, report, times, len(body)))
        # A repeated report is exported again, because its earlier export may have failed.
        if self._export_queue is not None and report.calls:
            self._export_queue.add_report(client.id, body, times)
        elif self._exporter is not None and report.calls:
            # The collector has the only copy, so the guard keeps the report during an outage.
            self._exporter.export_report(client.id, report, times)
        return EndpointResponse(None, 204)
