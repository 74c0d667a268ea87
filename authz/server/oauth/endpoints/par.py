"""The endpoint for pushed authorization requests (RFC 9126)."""

from urllib.parse import urlencode

from authz.common.clock import Clock
from authz.common.encoding import generate_secret
from authz.server.keys.secret_store import SecretStore
from authz.server.oauth.client_auth import ClientAuthenticator
from authz.server.oauth.dpop import DpopService
from authz.server.oauth.endpoints.authorization import (
    PUSHED_REQUEST_KIND,
    REQUEST_URI_PREFIX,
    AuthorizationRequestParser,
)
from authz.server.oauth.endpoints.pending_requests import PENDING_REQUEST_TTL, PendingRequestStore
from authz.server.oauth.request import OAuthRequest
from authz.server.store.tables.tickets import OneTimeRecord
from authz.server.wsgi.endpoint import EndpointResponse
from authz.server.wsgi.errors import OAuthRequestError, build_invalid_request_error

MAX_PUSHED_REQUEST_BYTES = 24 * 1024
# Hosted clients push the requests of all their users from a few IP addresses.
MAX_PUSHED_REQUESTS_PER_IP = 1000

_CREDENTIAL_PARAMETERS = ("client_secret", "client_assertion", "client_assertion_type")


class PushedAuthorizationEndpoint:
    def __init__(
        self,
        secret_store: SecretStore,
        client_authenticator: ClientAuthenticator,
        dpop_service: DpopService,
        parser: AuthorizationRequestParser,
        pending_request_store: PendingRequestStore,
        clock: Clock,
    ) -> None:
        self._secret_store = secret_store
        self._client_authenticator = client_authenticator
        self._dpop_service = dpop_service
        self._parser = parser
        self._pending_request_store = pending_request_store
        self._clock = clock

    def handle_request(self, request: OAuthRequest) -> EndpointResponse:
        self._dpop_service.verify_request_proof(request)
        client = self._client_authenticator.authenticate_client(
            request, initiates_authorization=True
        )
        if "request_uri" in request.form:
            raise build_invalid_request_error(
                "pushed_request_uri", "A pushed request cannot have a request_uri."
            )
        parameters = {**request.payload.datalist, "client_id": [client.id]}
        # A DPoP proof binds the code in the same way as the dpop_jkt parameter (RFC 9449 §10.1).
        if request.dpop_jkt and parameters.setdefault("dpop_jkt", [request.dpop_jkt]) != [
            request.dpop_jkt
        ]:
            raise OAuthRequestError(
                "invalid_dpop_proof", "other_key", "dpop_jkt does not match the DPoP proof's key."
            )
        query = urlencode(
            {name: parameters[name] for name in parameters if name not in _CREDENTIAL_PARAMETERS},
            doseq=True,
        )
        if len(query) > MAX_PUSHED_REQUEST_BYTES:
            error_description = (
                f"The pushed request exceeds {MAX_PUSHED_REQUEST_BYTES // 1024} KiB."
            )
            raise OAuthRequestError("invalid_request", "too_long", error_description, status=413)
        self._parser.validate_pushed_request(query, client, request.ip_address)
        request_uri = REQUEST_URI_PREFIX + generate_secret()
        record = OneTimeRecord(
            id=self._secret_store.compute_hmac(PUSHED_REQUEST_KIND, request_uri),
            kind=PUSHED_REQUEST_KIND,
            payload={"client_id": client.id, "query": query},
            expires_at=int(self._clock()) + PENDING_REQUEST_TTL,
        )
        self._pending_request_store.store_request(request, MAX_PUSHED_REQUESTS_PER_IP, record)
        return EndpointResponse(
            {"request_uri": request_uri, "expires_in": PENDING_REQUEST_TTL}, 201
        )
