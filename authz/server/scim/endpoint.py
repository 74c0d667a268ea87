"""The SCIM endpoint's authentication, limits and threads. This module imports no SCIM library."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from typing import TYPE_CHECKING
from wsgiref.types import WSGIEnvironment

from werkzeug.wsgi import get_content_length

from authz.common.concurrency import CooperativeThreadPool
from authz.common.logging import log_event
from authz.common.memory_budget import MemoryBudget, Reservation
from authz.errors import AuthzError, ServiceUnavailableError
from authz.server.api.authentication import AdminCaller
from authz.server.scim.authentication import ScimAuthenticator
from authz.server.wsgi.endpoint import (
    NO_STORE_HEADER,
    EndpointResponse,
    Headers,
    HttpResponse,
    log_oauth_error,
    read_body,
)
from authz.server.wsgi.errors import RETRY_AFTER_HEADER, OAuthRequestError
from authz.server.wsgi.metrics import get_request_timer

if TYPE_CHECKING:
    from authz.server.scim.application import ScimApplication

# A PUT request lists all members of a group, in about 80 bytes each.
MAX_GROUP_BODY_BYTES = 8 * 1024 * 1024
# The total size of the large bodies that a worker reads, queues and processes at a time.
MAX_CONCURRENT_BODY_BYTES = 2 * MAX_GROUP_BODY_BYTES
# Seconds for a request, including the time in the queue. A write continues after the timeout.
REQUEST_TIMEOUT = 60
_THREAD_COUNT = 2
# The limit applies to each pool.
_MAX_QUEUED_REQUESTS = 64
# A 401 response names every supported scheme (RFC 7644 §2).
_BASIC_CHALLENGE_HEADER = "WWW-Authenticate", 'Basic realm="SCIM"'

log = logging.getLogger("authz.scim")


class ScimEndpoint:
    def __init__(
        self, authenticator: ScimAuthenticator, create_application: Callable[[], ScimApplication]
    ) -> None:
        self._authenticator = authenticator
        # The libraries are slow to import, so the first request does that on a pool's thread.
        self._get_application = cache(create_application)
        self._body_budget = MemoryBudget()
        # A change to a large group must not delay a user's deactivation.
        self._user_pool, self._group_pool = (
            CooperativeThreadPool(name, _THREAD_COUNT, _MAX_QUEUED_REQUESTS, REQUEST_TIMEOUT)
            for name in ("SCIM users", "SCIM groups")
        )

    def handle_request(self, environ: WSGIEnvironment, path: str) -> HttpResponse:
        start_time = time.perf_counter()
        try:
            response = self._authenticate_and_dispatch(environ, path)
        except OAuthRequestError as error:
            log_oauth_error(error, "scim", None)
            if error.status_code == 401:
                error.extra_headers.append(_BASIC_CHALLENGE_HEADER)
            response = _build_error_response(
                error.status_code, error.error_description, error.extra_headers
            )
        except AuthzError as error:
            log_event(log, "request.deferred", logging.WARNING, endpoint="scim", cause=str(error))
            response = _build_error_response(503, "Try again shortly.", [RETRY_AFTER_HEADER])
        status, headers, body = response
        get_request_timer("scim", status)(time.perf_counter() - start_time)
        return status, headers, b"" if environ["REQUEST_METHOD"] == "HEAD" else body

    def _authenticate_and_dispatch(self, environ: WSGIEnvironment, path: str) -> HttpResponse:
        caller = self._authenticator.authenticate_request(environ)
        call = partial(self._call_application, caller, environ, path)
        if not path.lstrip("/").lower().startswith("groups"):
            return self._user_pool.run_off_event_loop(call, read_body(environ))
        limit = MAX_CONCURRENT_BODY_BYTES
        with closing(Reservation(self._body_budget, None, limit, limit)) as reservation:
            if not reservation.resize(min(get_content_length(environ) or 0, MAX_GROUP_BODY_BYTES)):
                raise ServiceUnavailableError(f"SCIM request bodies would exceed {limit} bytes.")
            body = read_body(environ, MAX_GROUP_BODY_BYTES)
            return self._group_pool.run_off_event_loop(call, body)

    def _call_application(
        self, caller: AdminCaller, environ: WSGIEnvironment, path: str, body: bytes
    ) -> HttpResponse:
        method = environ["REQUEST_METHOD"]
        query = environ.get("QUERY_STRING", "").encode("latin-1").decode(errors="replace")
        return (
            self._get_application()
            .handle_request(
                caller,
                "GET" if method == "HEAD" else method,
                path,
                query,
                body,
                environ.get("CONTENT_TYPE", ""),
            )
            .encode()
        )


def _build_error_response(status: int, detail: str, headers: Headers) -> HttpResponse:
    schemas = ["urn:ietf:params:scim:api:messages:2.0:Error"]
    body = {"schemas": schemas, "status": str(status), "detail": detail}
    return EndpointResponse(
        body, status, [NO_STORE_HEADER, *headers], "application/scim+json"
    ).encode()
