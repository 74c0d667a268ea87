"""Unit tests of revocation purging in `IssuerState` and of wildcard pattern matching."""

import pytest

from authz.guard.issuer.state import IssuerState
from authz.guard.policy.patterns import has_pattern_overlap, is_pattern_match


def test_purge_removes_only_expired_revocations():
    issuer_state = IssuerState("https://auth.example")
    issuer_state.revoked_ids |= {"expired": 99, "active": 100}

    issuer_state.purge_expired_revocations(100)

    assert issuer_state.revoked_ids == {"active": 100}


@pytest.mark.parametrize(
    ("first_pattern", "second_pattern"), [("a*x", "a*y"), ("a", "a*a"), ("a*a", "a")]
)
def test_patterns_without_common_match_do_not_overlap(first_pattern, second_pattern):
    assert not has_pattern_overlap(first_pattern, second_pattern)


def test_pattern_suffix_is_anchored_to_end_of_name():
    assert is_pattern_match("a*.md", "a/b.md")
    assert not is_pattern_match("a*.md", "a/b.key")
