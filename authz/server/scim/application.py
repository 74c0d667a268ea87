"""The handling of an authenticated SCIM request by scim2-server. Every function here blocks."""

import logging
import time
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from scim2_models import (
    InvalidSyntaxException,
    PatchOp,
    PayloadTooLargeException,
    Resource,
    ResponseParameters,
    SCIMException,
    TooManyException,
)
from scim2_server.conditions import Conditions
from scim2_server.handler import ScimHandler
from scim2_server.requests import ScimRequest
from scim2_server.responses import ScimResponse
from scim2_server.routing import Operation
from scim2_server.service import ScimService

from authz.common.clock import Clock
from authz.common.logging import log_event
from authz.errors import ServiceUnavailableError, StaleUpdateError
from authz.server.admin.users import UserAdmin
from authz.server.api.authentication import AdminCaller
from authz.server.audit import AuditLog
from authz.server.scim.directory import find_directory
from authz.server.scim.members import MemberChanges, extract_member_operations, extract_members
from authz.server.scim.payloads import (
    check_expressions,
    check_item_count,
    check_keys,
    check_value_count,
    expand_manager,
    get_value,
)
from authz.server.scim.schema import PROVIDER
from authz.server.scim.storage import DirectoryStorage
from authz.server.scim.user_sync import UserSynchronizer
from authz.server.scim.writer import ResourceWriter
from authz.server.settings import Settings
from authz.server.settings.admin_resources import SCIM_PATH
from authz.server.store.database import Database
from authz.server.store.tables import scim_members
from authz.server.users.service import UserService
from authz.server.wsgi.endpoint import MAX_BODY_BYTES, NO_STORE_HEADER, EndpointResponse

# Seconds for which a write is repeated while other requests change the same resource.
CONFLICT_TIMEOUT = 10
MAX_MEMBERS_PER_RESPONSE = 250_000

log = logging.getLogger("authz.scim")


class _Service(ScimService):
    def patch_response(
        self, base_url: str, resource: Resource[Any], response_parameters: ResponseParameters[Any]
    ) -> ScimResponse:
        """Return a patched user, as Entra and Okta document it. A group's response is a 204."""
        if self.get_resource_type_of(resource).name == "User":
            return self.replacement_response(base_url, resource, response_parameters)
        return super().patch_response(base_url, resource, response_parameters)

    def apply_replacement(
        self, current: Resource[Any], replacement: Resource[Any], conditions: Conditions
    ) -> Resource[Any]:
        """Never skip the storage, which reapplies an unchanged deactivation to the account."""
        super().apply_replacement(current, replacement, conditions)
        return replacement

    def apply_patch(
        self, current: Resource[Any], patch_op: PatchOp[Any], conditions: Conditions
    ) -> Resource[Any]:
        """Never report a patch as without effect, because the storage applies member changes."""
        super().apply_patch(current, patch_op, conditions)
        return current


class ScimApplication:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        user_service: UserService,
        user_admin: UserAdmin,
        audit_log: AuditLog,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._db = db
        self._audit_log = audit_log
        self._clock = clock
        self._base_url = settings.issuer + SCIM_PATH
        self._service = _Service(PROVIDER)
        self._synchronizer = UserSynchronizer(db, user_service, user_admin, audit_log)

    def handle_request(
        self, caller: AdminCaller, method: str, path: str, query: str, body: bytes, media_type: str
    ) -> EndpointResponse:
        """Return the response for `path`, which is relative to the SCIM base URL."""
        parameters = dict(parse_qsl(query, keep_blank_values=True))
        headers = {"Content-Type": media_type}
        request = ScimRequest(method, self._base_url, path, parameters, headers, body)
        try:
            response = self._run_handler(caller, request)
            self._insert_members(response.body or {})
        except RecursionError:
            error = InvalidSyntaxException(
                detail="The body, a filter or a path is nested too deeply."
            )
            response = self._service.error_response(error)
        except SCIMException as error:
            detail = str(error)[:500]
            log_event(
                log, "scim.refused", client_id=caller.client.id, status=error.status, detail=detail
            )
            response = self._service.error_response(error)
        media_type = response.headers.pop("Content-Type")
        response_headers = [NO_STORE_HEADER, *response.headers.items()]
        return EndpointResponse(response.body, int(response.status), response_headers, media_type)

    def _run_handler(self, caller: AdminCaller, request: ScimRequest) -> ScimResponse:
        directory = find_directory(self._settings, caller.client.id)
        writer = ResourceWriter(
            directory, caller.actor, self._synchronizer, self._audit_log, self._clock
        )
        target = self._service.match(request)
        is_group_request = (target.endpoint or "").lower() == "groups"
        member_changes = self._rewrite_body(request, target.operation, is_group_request)
        deadline = time.monotonic() + CONFLICT_TIMEOUT
        try:
            while time.monotonic() < deadline:
                storage = DirectoryStorage(self._db, directory, writer, member_changes)
                with suppress(StaleUpdateError):
                    return ScimHandler(self._service, storage).handle(request)
        finally:
            # This also completes an interrupted request, whose repetition may get a 404 or a 409.
            if is_group_request:
                self._synchronizer.sync_pending_users()
        raise ServiceUnavailableError(
            f"{request.path} was changed by other requests for {CONFLICT_TIMEOUT} s."
        )

    def _rewrite_body(
        self, request: ScimRequest, operation: Operation, is_group_request: bool
    ) -> MemberChanges:
        """Prepare `request.body` for the library, and return the member changes that it had."""
        check_keys(request.query)
        check_expressions(request.query)
        changes = MemberChanges()
        if request.method in ("POST", "PUT", "PATCH") and operation is not Operation.bulk:
            check_value_count(request.body)
            payload = self._service.decode_body(request.body, request.header("Content-Type"))
            if not isinstance(payload, dict):
                raise InvalidSyntaxException(detail="The request body must be a JSON object.")
            check_keys(payload)
            check_expressions(payload)
            operations = get_value(payload, "operations")
            operations = operations if isinstance(operations, list) else []
            if not is_group_request:
                expand_manager(payload)
            elif operation in (Operation.create, Operation.replace):
                changes = extract_members(payload)
            else:
                changes = extract_member_operations(operations)
            check_item_count(len(operations), "Operations on attributes other than members")
            request.body = msgspec.json.encode(payload)
        if len(request.body) > MAX_BODY_BYTES:
            raise PayloadTooLargeException(
                detail=f"The request body exceeds {MAX_BODY_BYTES // 1024} KiB without `members`."
            )
        return changes

    def _insert_members(self, body: dict[str, Any]) -> None:
        """Replace each placeholder member, keeping the sub-attributes that the request selected."""
        remaining_count = MAX_MEMBERS_PER_RESPONSE
        for group in body.get("Resources", [body]):
            if not group.get("members"):
                continue
            member_ids = self._db.run_query(
                scim_members.list_member_ids, group["id"], limit=remaining_count + 1
            )
            if (remaining_count := remaining_count - len(member_ids)) < 0:
                raise TooManyException(
                    detail=f"The response would list more than {MAX_MEMBERS_PER_RESPONSE} members. "
                    "Send excludedAttributes=members, or a lower count."
                )
            placeholder = group["members"][0]
            id_keys = placeholder.keys() & {"value", "$ref"}
            group["members"] = [
                placeholder
                | {key: placeholder[key].removesuffix("ID") + member_id for key in id_keys}
                for member_id in member_ids
            ]
