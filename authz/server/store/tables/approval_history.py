"""The lists of approval requests that a user may see, and the size limit of the history."""

from sqlalchemy import Connection, Select, and_, bindparam, func, or_, select

from authz.common.paging import Page, PageRequest
from authz.server.store.columns import fetch_all, fetch_one
from authz.server.store.pagination import Listing
from authz.server.store.tables.approvals import (
    IS_PENDING,
    SELECT_APPROVALS,
    ApprovalRecord,
    approvals,
)
from authz.server.store.tables.users import User

# These statements require the parameters from `_bind_user`.
_IS_OWN_REQUEST = approvals.c.subject == bindparam("user_id")
_IS_IN_APPROVER_GROUP = approvals.c.approver_group.in_(bindparam("groups", expanding=True))
_IS_DECIDABLE = or_(
    and_(_IS_OWN_REQUEST, approvals.c.approver_group.is_(None)),
    and_(~_IS_OWN_REQUEST, _IS_IN_APPROVER_GROUP),
)
_SELECT_PENDING = (
    SELECT_APPROVALS.where(IS_PENDING)
    .order_by(approvals.c.created_at, approvals.c.id)
    .limit(bindparam("limit"))
)
_SELECT_DECIDABLE = _SELECT_PENDING.where(_IS_DECIDABLE)
_SELECT_AWAITED = _SELECT_PENDING.where(_IS_OWN_REQUEST, approvals.c.approver_group.is_not(None))
_COUNT_DECIDABLE = select(func.count()).select_from(approvals).where(IS_PENDING, _IS_DECIDABLE)


def _bind_user(user: User, now: float) -> dict[str, object]:
    return {"user_id": user.id, "groups": user.groups, "now": int(now)}


def _select_visible(user: User, cutoff: float) -> Select[*tuple[object, ...]]:
    """Select the requests that `user` made, decided or is an approver for.

    Requests that expired before `cutoff` are omitted, although they may not be purged yet.
    """
    return SELECT_APPROVALS.where(
        approvals.c.expires_at > int(cutoff),
        or_(
            approvals.c.subject == user.id,
            approvals.c.approver_id == user.id,
            approvals.c.approver_group.in_(user.groups),
        ),
    )


def find_visible_approval(
    conn: Connection, user: User, approval_id: str, now: float, cutoff: float
) -> ApprovalRecord | None:
    statement = _select_visible(user, cutoff).where(approvals.c.id == approval_id)
    return fetch_one(conn, ApprovalRecord, statement, now=int(now))


def list_decidable_approvals(
    conn: Connection, user: User, now: float, limit: int
) -> list[ApprovalRecord]:
    """Return up to `limit` pending requests that `user` can approve, oldest first."""
    return fetch_all(conn, ApprovalRecord, _SELECT_DECIDABLE, limit=limit, **_bind_user(user, now))


def count_decidable_approvals(conn: Connection, user: User, now: float) -> int:
    return conn.execute(_COUNT_DECIDABLE, _bind_user(user, now)).scalar_one()


def list_awaited_approvals(
    conn: Connection, user: User, now: float, limit: int
) -> list[ApprovalRecord]:
    """Return up to `limit` pending requests of `user` that a group decides, oldest first."""
    return fetch_all(conn, ApprovalRecord, _SELECT_AWAITED, limit=limit, **_bind_user(user, now))


def fetch_history_page(
    conn: Connection, user: User, now: float, cutoff: float, page_request: PageRequest
) -> Page[ApprovalRecord]:
    """Return a page of the visible requests that are not pending, newest first."""
    statement = _select_visible(user, cutoff).where(~IS_PENDING).params(now=int(now))
    sort_key = approvals.c.created_at, approvals.c.id
    listing = Listing(ApprovalRecord, statement, sort_key, is_descending=True)
    return listing.fetch_page(conn, page_request)


def find_last_run(
    conn: Connection, approval: ApprovalRecord, viewer: User | None, now: float, cutoff: float
) -> ApprovalRecord | None:
    """Return the other request for the call of `approval` that was used last, or None.

    Only requests that `viewer` may see qualify or, if `viewer` is None, those of the same subject.
    """
    if approval.call_digest is None:
        return None
    statement = (
        _select_last_run(_select_visible(viewer, cutoff)) if viewer else _SELECT_OWN_LAST_RUN
    )
    values = {"id": approval.id, "subject": approval.subject, "call_digest": approval.call_digest}
    return fetch_one(conn, ApprovalRecord, statement, now=int(now), cutoff=int(cutoff), **values)


def _select_last_run(candidates: Select[*tuple[object, ...]]) -> Select[*tuple[object, ...]]:
    statement = candidates.where(
        approvals.c.call_digest == bindparam("call_digest"),
        approvals.c.state == "used",
        approvals.c.id != bindparam("id"),
    )
    return statement.order_by(approvals.c.used_at.desc()).limit(1)


# A guard polls with this statement, which takes longer to build than to execute.
_SELECT_OWN_LAST_RUN = _select_last_run(
    SELECT_APPROVALS.where(
        approvals.c.subject == bindparam("subject"), approvals.c.expires_at > bindparam("cutoff")
    )
)


def trim_undecided_history(conn: Connection, subject: str, now: float, kept_count: int) -> None:
    """Delete the expired requests of `subject` that nobody decided, except the newest ones."""
    surplus_ids = (
        select(approvals.c.id)
        .filter_by(subject=subject, approver_id=None)
        .where(approvals.c.expires_at <= bindparam("now"))
        .order_by(approvals.c.created_at.desc(), approvals.c.id.desc())
        .offset(kept_count)
        .correlate(None)
    )
    conn.execute(approvals.delete().where(approvals.c.id.in_(surplus_ids)), {"now": int(now)})
