"""Cursor-based pagination of the revocation feed."""

import re
from dataclasses import dataclass

from authz.protocol.revocation_feed import FEED_PAGE_SIZE
from authz.server.store.database import Connection
from authz.server.store.tables import revocations

_CURSOR_PATTERN = re.compile(r"([0-9]{1,18})\.([0-9a-f]{16})")


@dataclass(frozen=True, slots=True)
class FeedPage:
    expiry_by_revocation_id: dict[str, int]
    cursor: str
    has_more: bool


def read_feed_page(conn: Connection, since: str) -> FeedPage:
    """Return the page of revocations after the cursor `since`.

    A cursor identifies the last entry that the reader received. If `since` is malformed or that
    entry no longer exists, return the first page.
    """
    rows = None
    if cursor_match := _CURSOR_PATTERN.fullmatch(since):
        # One query reads the cursor's row and the later rows, so all come from the same snapshot.
        rows_from_cursor = revocations.list_revocations_from(
            conn, int(cursor_match[1]), FEED_PAGE_SIZE + 1
        )
        if rows_from_cursor and rows_from_cursor[0][:2] == (int(cursor_match[1]), cursor_match[2]):
            rows = rows_from_cursor[1:]
    if rows is None:
        rows, since = revocations.list_revocations_from(conn, 0, FEED_PAGE_SIZE), ""
    return FeedPage(
        expiry_by_revocation_id={
            revocation_id: expires_at for _, _, revocation_id, expires_at in rows
        },
        cursor="{}.{}".format(*rows[-1]) if rows else since,
        has_more=len(rows) == FEED_PAGE_SIZE,
    )
