"""Validation of the `User` and `SignIn` values that the host application returns."""

import pytest

from authz.embed import SignIn, User
from authz.server.settings.section import MAX_GROUPS_PER_USER


@pytest.mark.parametrize(
    "fields",
    [{"id": "7\n"}, {"groups": [f"g{index}" for index in range(MAX_GROUPS_PER_USER + 1)]}],
)
def test_user_rejects_unprintable_id_and_too_many_groups(fields):
    with pytest.raises(ValueError, match="must be"):
        User(**{"id": "7", "username": "alice"} | fields)


@pytest.mark.parametrize("fields", [(7, 0), ("7", "today")])
def test_sign_in_rejects_non_string_id_and_non_numeric_timestamp(fields):
    with pytest.raises(ValueError, match="must be given"):
        SignIn(*fields)
