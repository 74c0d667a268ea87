"""The transactions that store SCIM resources and apply them to users."""

import logging
from typing import Any

import msgspec
from msgspec import structs
from scim2_models import InvalidValueException, UniquenessException

from authz.common.clock import Clock
from authz.common.encoding import generate_id
from authz.common.logging import log_event
from authz.errors import StaleUpdateError
from authz.server.audit import Actor, AuditLog
from authz.server.scim.directory import Directory
from authz.server.scim.members import MemberChanges
from authz.server.scim.payloads import MAX_KEY_LENGTH, is_valid_key, normalize_key
from authz.server.scim.user_sync import UserSynchronizer
from authz.server.settings.section import MAX_GROUPS_PER_USER
from authz.server.store.database import Connection
from authz.server.store.tables import scim_members, scim_resources
from authz.server.store.tables.scim_resources import ScimRecord
from authz.server.wsgi.endpoint import MAX_BODY_BYTES

# An audit entry lists at most this many added members, and as many removed members.
MAX_AUDITED_MEMBERS = 100
# The values of a resource's multi-valued attributes. Each takes about 1 KiB in a page's memory.
MAX_VALUES_PER_RESOURCE = 250
_NAME_ATTRIBUTES = {"User": "userName", "Group": "displayName"}

log = logging.getLogger("authz.scim")


class ResourceWriter:
    """Writes to one directory on behalf of `actor`.

    A method's `current` is the record from which the change was computed, or None to create a
    resource. The method raises `StaleUpdateError` if that record has changed.
    """

    def __init__(
        self,
        directory: Directory,
        actor: Actor,
        synchronizer: UserSynchronizer,
        audit_log: AuditLog,
        clock: Clock,
    ) -> None:
        self._directory = directory
        self._actor = actor
        self._synchronizer = synchronizer
        self._audit_log = audit_log
        self._clock = clock

    def save_user(
        self, conn: Connection, current: ScimRecord | None, attributes: dict[str, Any]
    ) -> ScimRecord:
        record = self._lock_and_build_record(conn, "User", current, attributes)
        # A request without `externalId` keeps the link, so that its deactivation applies.
        if record.external_id and record.external_id != (current and current.external_id):
            record = self._link_record(conn, record, record.external_id, is_new=current is None)
        if current and current.attributes == attributes:
            record = current  # `lastModified` must not change (RFC 7644 §3.5.2.1).
        else:
            emails = (email.get("value") for email in attributes.get("emails", ()))
            email_keys = {normalize_key(email) for email in emails if is_valid_key(email)}
            scim_resources.save_record(conn, record, email_keys)
            self._record_save(conn, "user", current, record)
        if current and current.user_id and current.user_id != record.user_id:
            self._synchronizer.unlink_user(conn, self._actor, current.user_id)
        self._synchronizer.sync_or_queue_users(conn, self._actor, {record.id})
        if record.user_id is None:
            detail = "The SCIM user affects no account until the provider sends its externalId."
            log_event(log, "scim.user_unlinked", logging.WARNING, id=record.id, detail=detail)
        return record

    def delete_user(self, conn: Connection, current: ScimRecord) -> None:
        _lock_unchanged_record(conn, current)
        scim_resources.delete_record(conn, current.id)
        self._record_event(conn, "scim.user_deleted", current)
        if current.user_id:
            self._synchronizer.deactivate_user(conn, self._actor, current.user_id)

    def save_group(
        self,
        conn: Connection,
        current: ScimRecord | None,
        attributes: dict[str, Any],
        changes: MemberChanges,
    ) -> ScimRecord:
        record = self._lock_and_build_record(conn, "Group", current, attributes)
        if current is None or current.attributes["displayName"] != attributes["displayName"]:
            _check_group_name(conn, record)
        added, removed = self._resolve_member_changes(conn, record.id, changes)
        has_new_attributes = current is None or current.attributes != attributes
        if current and not (has_new_attributes or added or removed):
            return current
        scim_resources.save_record(conn, record)
        scim_members.update_members(conn, record.id, added, removed)
        self._check_group_limit(conn, added)
        self._record_save(
            conn,
            "group",
            current,
            record,
            added_count=len(added),
            added=sorted(added)[:MAX_AUDITED_MEMBERS],
            removed_count=len(removed),
            removed=sorted(removed)[:MAX_AUDITED_MEMBERS],
        )
        affected_ids = added | removed
        if has_new_attributes:
            affected_ids.update(scim_members.list_member_ids(conn, record.id, include_removed=True))
        self._synchronizer.sync_or_queue_users(conn, self._actor, affected_ids)
        return record

    def delete_group(self, conn: Connection, current: ScimRecord) -> None:
        _lock_unchanged_record(conn, current)
        member_ids = scim_members.list_member_ids(conn, current.id, include_removed=True)
        scim_resources.delete_record(conn, current.id)
        self._record_event(conn, "scim.group_deleted", current)
        self._synchronizer.sync_or_queue_users(conn, self._actor, {*member_ids})

    def _lock_and_build_record(
        self,
        conn: Connection,
        resource_type: str,
        current: ScimRecord | None,
        attributes: dict[str, Any],
    ) -> ScimRecord:
        name_attribute = _NAME_ATTRIBUTES[resource_type]
        _check_attributes(attributes, name_attribute)
        _lock_unchanged_record(conn, current)
        name, now = attributes[name_attribute], int(self._clock())
        record = ScimRecord(
            id=current.id if current else generate_id("s"),
            collection=self._directory.get_collection(resource_type),
            name_key=normalize_key(name),
            external_id=attributes.get("externalId"),
            user_id=current.user_id if current else None,
            attributes=attributes,
            created_at=current.created_at if current else now,
            modified_at=now,
        )
        if scim_resources.find_ids(conn, record.collection, "name_key", record.name_key) - {
            record.id
        }:
            raise UniquenessException(detail=f"{name_attribute} '{name}' is already in use.")
        return record

    def _link_record(
        self, conn: Connection, record: ScimRecord, external_id: str, *, is_new: bool
    ) -> ScimRecord:
        """Return `record` with the user whose subject is `external_id`."""
        self._directory.check_tenant(conn)
        subject = self._directory.parse_subject(external_id)
        user_id = self._synchronizer.link_user(
            conn, self._actor, self._directory, subject, record.attributes["userName"]
        )
        if scim_resources.find_ids(conn, record.collection, "user_id", user_id) - {record.id}:
            raise UniquenessException(detail=f"externalId '{external_id}' is already in use.")
        if user_id != record.user_id:
            self._synchronizer.reset_state(conn, user_id)
        # A resource that was relinked to another user may still have the ID.
        can_use_id = is_new and scim_resources.get_record(conn, user_id) is None
        return structs.replace(record, id=user_id if can_use_id else record.id, user_id=user_id)

    def _resolve_member_changes(
        self, conn: Connection, group_id: str, changes: MemberChanges
    ) -> tuple[set[str], set[str]]:
        """Return the IDs of the new members, and of the current members that are removed."""
        if changes.is_replacement:
            member_ids = {*scim_members.list_member_ids(conn, group_id)}
        else:
            member_ids = scim_members.filter_member_ids(
                conn, group_id, changes.added | changes.removed
            )
        added = changes.added - member_ids
        collection = self._directory.get_collection("User")
        if missing_ids := scim_resources.list_missing_ids(conn, collection, added):
            raise InvalidValueException(
                detail=f"members has the value '{min(missing_ids)}', which is not the id of a "
                "user. Create the user first. Nested groups are not supported."
            )
        return added, member_ids - changes.added

    def _check_group_limit(self, conn: Connection, added: set[str]) -> None:
        """Limit the groups in access tokens. With a `groups` table, the settings limit them."""
        if self._directory.config.groups:
            return
        if member_id := scim_members.find_member_over_limit(conn, added, MAX_GROUPS_PER_USER):
            raise InvalidValueException(
                detail=f"members has the value '{member_id}', but that user is already in "
                f"{MAX_GROUPS_PER_USER} groups. Map the required groups in the `groups` setting."
            )

    def _record_save(
        self,
        conn: Connection,
        noun: str,
        current: ScimRecord | None,
        record: ScimRecord,
        **detail: Any,
    ) -> None:
        if current:
            old, new = current.attributes, record.attributes
            detail["attributes"] = sorted(key for key in old | new if old.get(key) != new.get(key))
        self._record_event(
            conn, f"scim.{noun}_{'updated' if current else 'created'}", record, **detail
        )

    def _record_event(
        self, conn: Connection, event: str, record: ScimRecord, **detail: Any
    ) -> None:
        self._audit_log.record_event(
            conn,
            event,
            self._actor,
            user_id=record.user_id,
            scim_id=record.id,
            name=record.attributes.get("userName") or record.attributes["displayName"],
            **{key: value for key, value in detail.items() if value},
        )


def _lock_unchanged_record(conn: Connection, current: ScimRecord | None) -> None:
    scim_resources.lock_writes(conn)
    if current:
        stored = scim_resources.get_record(conn, current.id)
        if stored is None or (stored.attributes, stored.user_id) != (
            current.attributes,
            current.user_id,
        ):
            raise StaleUpdateError(f"The resource {current.id} was changed concurrently.")


def _check_group_name(conn: Connection, record: ScimRecord) -> None:
    """Reject a name that would match the settings that identify another group by `externalId`."""
    name = record.attributes["displayName"]
    if scim_resources.find_ids(conn, record.collection, "external_id", name) - {record.id}:
        raise UniquenessException(
            detail=f"displayName '{name}' is the externalId of another group. Rename the group."
        )


def _check_attributes(attributes: dict[str, Any], name_attribute: str) -> None:
    for name in name_attribute, "externalId":
        if (name in attributes or name == name_attribute) and not is_valid_key(
            attributes.get(name)
        ):
            raise InvalidValueException(
                detail=f"{name} must have 1 to {MAX_KEY_LENGTH} characters, none of them a "
                "control character."
            )
    counts = {name: len(value) for name, value in attributes.items() if isinstance(value, list)}
    if sum(counts.values()) > MAX_VALUES_PER_RESOURCE:
        raise InvalidValueException(
            detail=f"The multi-valued attributes have more than {MAX_VALUES_PER_RESOURCE} values "
            f"in total. Shorten {max(counts, key=counts.__getitem__)}."
        )
    if len(msgspec.json.encode(attributes)) > MAX_BODY_BYTES:
        largest_name = max(attributes, key=lambda name: len(str(attributes[name])))
        raise InvalidValueException(
            detail=f"The resource exceeds {MAX_BODY_BYTES // 1024} KiB. Shorten {largest_name}."
        )
