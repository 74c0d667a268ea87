"""The scim2-server storage, which reads and writes one directory for one request."""

import time
from datetime import UTC, datetime
from itertools import batched
from typing import Any

from scim2_models import (
    Context,
    NotFoundException,
    Resource,
    ResourceType,
    ResponseParameters,
    ScimFilter,
    SearchRequest,
    TooManyException,
)
from scim2_server.storage import ScimStorage, SearchPage

from authz.server.scim.directory import Directory
from authz.server.scim.members import MemberChanges
from authz.server.scim.payloads import is_valid_key
from authz.server.scim.schema import PROVIDER
from authz.server.scim.search import find_candidate_ids, list_compared_members
from authz.server.scim.writer import ResourceWriter
from authz.server.store.database import Connection, Database
from authz.server.store.tables import scim_members, scim_resources
from authz.server.store.tables.scim_resources import ScimRecord

# The number of resources of one type on which a filter is evaluated.
MAX_FILTERED_RESOURCES = 1000
# The number of those resources that are in memory at a time.
_FILTER_BATCH_SIZE = 10
# Seconds for the evaluation, whose time also depends on the filter's and the resources' sizes.
FILTER_TIMEOUT = 10
# The member of every loaded group. `ScimApplication` replaces it if it reaches the response.
PLACEHOLDER_MEMBER = {"value": "ID", "$ref": "Users/ID", "type": "User"}
_UNSTORED_ATTRIBUTES = ("schemas", "id", "meta", "password", "groups", "members")


class DirectoryStorage(ScimStorage):
    """`member_changes` are applied by `create` and `update`, whose groups have no real members."""

    def __init__(
        self,
        db: Database,
        directory: Directory,
        writer: ResourceWriter,
        member_changes: MemberChanges,
    ) -> None:
        self._db = db
        self._directory = directory
        self._writer = writer
        self._member_changes = member_changes
        # The record that `get` returned, on which a following write depends.
        self._current: ScimRecord | None = None

    def get(
        self,
        resource_type: ResourceType,
        resource_id: str,
        *,
        response_parameters: ResponseParameters[Any] | None = None,
    ) -> Resource[Any]:
        record = is_valid_key(resource_id) and self._db.run_query(
            scim_resources.get_record, resource_id
        )
        if not record or record.collection != self._get_collection(resource_type):
            raise NotFoundException(
                detail=f"No {resource_type.name} has the id {resource_id[:100]!r}."
            )
        self._current = record
        return self._db.run_query(_build_resources, resource_type, [record])[0]

    def search(
        self,
        resource_types: list[ResourceType],
        search_request: SearchRequest[Any],
        *,
        position: Any = None,
    ) -> SearchPage:
        start, count = (search_request.start_index or 1) - 1, search_request.count or 0
        total_count, resources = 0, list[Resource[Any]]()
        for resource_type in resource_types:
            offset, limit = max(start - total_count, 0), count - len(resources)
            match_count, records = self._db.run_query(
                self._find_records, resource_type, search_request.filter, offset, limit
            )
            total_count += match_count
            resources += self._db.run_query(_build_resources, resource_type, records)
        return SearchPage(total_count, resources)

    def create(self, resource_type: ResourceType, resource: Resource[Any]) -> Resource[Any]:
        return self.update(resource_type, resource)

    def update(
        self,
        resource_type: ResourceType,
        resource: Resource[Any],
        *,
        expected_version: str | None = None,
    ) -> Resource[Any]:
        attributes = {
            name: value
            for name, value in _remove_empty_values(
                resource.model_dump(scim_ctx=Context.DEFAULT)
            ).items()
            if name not in _UNSTORED_ATTRIBUTES
        }
        if resource_type.name == "User":
            record = self._db.run_transaction(self._writer.save_user, self._current, attributes)
            self._check_tenant()
        else:
            record = self._db.run_transaction(
                self._writer.save_group, self._current, attributes, self._member_changes
            )
        return self._db.run_query(_build_resources, resource_type, [record])[0]

    def delete(
        self, resource_type: ResourceType, resource_id: str, *, expected_version: str | None = None
    ) -> None:
        assert self._current is not None
        if resource_type.name == "User":
            self._db.run_transaction(self._writer.delete_user, self._current)
            self._check_tenant()
        else:
            self._db.run_transaction(self._writer.delete_group, self._current)

    def _check_tenant(self) -> None:
        """Report a write that may have missed the account with which the user logs in.

        The write is already committed, so that this error never prevents a deactivation.
        """
        self._db.run_query(self._directory.check_tenant)

    def _get_collection(self, resource_type: ResourceType) -> str:
        return self._directory.get_collection(str(resource_type.name))

    def _find_records(
        self,
        conn: Connection,
        resource_type: ResourceType,
        scim_filter: ScimFilter[Any] | None,
        offset: int,
        limit: int,
    ) -> tuple[int, list[ScimRecord]]:
        """Return the number of matches, and up to `limit` of them from `offset`."""
        collection = self._get_collection(resource_type)
        if scim_filter is None:
            total_count = scim_resources.count_records(conn, collection)
            page_ids = scim_resources.list_ids(conn, collection, min(offset, total_count), limit)
            return total_count, scim_resources.list_records(conn, page_ids)
        member_ids = list_compared_members(scim_filter)
        candidate_ids = find_candidate_ids(conn, collection, scim_filter.ast)
        if candidate_ids is None:
            candidate_ids = {
                *scim_resources.list_ids(conn, collection, 0, MAX_FILTERED_RESOURCES + 1)
            }
        if len(candidate_ids) > MAX_FILTERED_RESOURCES:
            raise _build_scan_error(f"on over {MAX_FILTERED_RESOURCES} resources")
        matching_ids, deadline = [], time.monotonic() + FILTER_TIMEOUT
        for ids in batched(sorted(candidate_ids), _FILTER_BATCH_SIZE, strict=False):
            if time.monotonic() > deadline:
                raise _build_scan_error(f"for over {FILTER_TIMEOUT} seconds")
            records = scim_resources.list_records(conn, ids)
            records = [record for record in records if record.collection == collection]
            resources = _build_resources(conn, resource_type, records, member_ids)
            matching_ids += [str(item.id) for item in resources if scim_filter.match(item)]
        page_ids = matching_ids[offset : offset + limit]
        return len(matching_ids), scim_resources.list_records(conn, page_ids)


def _build_scan_error(extent: str) -> TooManyException:
    return TooManyException(
        detail=f"filter would be evaluated {extent}. Add an eq condition on id, externalId, "
        "userName, emails or displayName (groups)."
    )


def _build_resources(
    conn: Connection,
    resource_type: ResourceType,
    records: list[ScimRecord],
    member_ids: set[str] | None = None,
) -> list[Resource[Any]]:
    """Convert `records`. A group has its members among `member_ids`, or else the placeholder."""
    model: Any = PROVIDER.model_for(resource_type)
    is_user = resource_type.name == "User"
    memberships = scim_members.list_memberships(conn, [record.id for record in records if is_user])
    resources = []
    for record in records:
        values = record.attributes | {"id": record.id}
        values["meta"] = {
            "resourceType": resource_type.name,
            "created": datetime.fromtimestamp(record.created_at, UTC),
            "lastModified": datetime.fromtimestamp(record.modified_at, UTC),
        }
        if is_user:
            values["groups"] = [
                {"value": item.group_id, "display": item.attributes["displayName"]}
                for item in memberships[record.id]
                if not item.is_removed
            ] or None
        elif member_ids is None:
            values["members"] = [PLACEHOLDER_MEMBER]
        else:
            compared_ids = scim_members.filter_member_ids(conn, record.id, member_ids)
            values["members"] = [{"value": member_id} for member_id in compared_ids]
        resources.append(model.model_validate(values))
    return resources


def _remove_empty_values(value: Any) -> Any:
    """Return `value` without nulls and empty containers, which mean unassigned (RFC 7643 §2.5)."""
    if isinstance(value, list):
        return [item for item in map(_remove_empty_values, value) if item not in (None, [], {})]
    if isinstance(value, dict):
        items = ((name, _remove_empty_values(item)) for name, item in value.items())
        return {name: item for name, item in items if item not in (None, [], {})}
    return value
