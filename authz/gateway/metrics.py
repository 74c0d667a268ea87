"""The gateway's /metrics endpoint."""

import hmac
import os

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from authz.common.encoding import hash_sha256
from authz.common.timed_thread_pool import TimedThreadPool
from authz.errors import ServiceUnavailableError
from authz.guard.mcp.errors import HttpResponse, build_json_response
from authz.guard.middleware.asgi_scope import AsgiScope

_NO_STORE_HEADER = b"cache-control", b"no-store"
# A scrape reads the files of all workers.
_SCRAPE_POOL = TimedThreadPool("the metrics", max_threads=1, max_queued=16, timeout=10)


class MetricsEndpoint:
    """Serves the metrics that all workers have recorded in `registry`, to the bearer of `token`."""

    def __init__(self, token: str) -> None:
        self._token_hash = hash_sha256(token)
        self.registry = self._scraped_registry = CollectorRegistry()
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._scraped_registry = CollectorRegistry()
            MultiProcessCollector(self._scraped_registry)  # type: ignore[no-untyped-call]

    async def build_response(self, scope: AsgiScope) -> HttpResponse:
        authorization = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
        scheme, _, token = authorization.partition(" ")
        is_token_valid = hmac.compare_digest(hash_sha256(token), self._token_hash)
        if scheme.lower() != "bearer" or not is_token_valid:
            return _build_error(401, "Send the metrics token.", (b"www-authenticate", b"Bearer"))
        if scope["method"] not in ("GET", "HEAD"):
            return _build_error(405, "Use GET.", (b"allow", b"GET, HEAD"))
        try:
            body = await _SCRAPE_POOL.run_async(generate_latest, self._scraped_registry)
        except ServiceUnavailableError as error:
            return _build_error(503, str(error), (b"retry-after", b"5"))
        content_type = b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode()
        content_length = b"content-length", b"%d" % len(body)
        return HttpResponse(200, [content_type, content_length, _NO_STORE_HEADER], body)


def _build_error(status: int, description: str, header: tuple[bytes, bytes]) -> HttpResponse:
    return build_json_response(status, {"error": description}, [header, _NO_STORE_HEADER])
