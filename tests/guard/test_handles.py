from contextlib import contextmanager

import pytest

from authz.errors import ConfigurationError
from authz.guard import Caller, Handles, InvalidHandle
from authz.guard.handles import MAX_HANDLE_LENGTH
from authz.guard.identity import current_caller

KEY, NEW_KEY = "k" * 32, "n" * 32


@contextmanager
def set_current_caller(
    issuer="https://auth.example", subject="u_alice", client_id="app", aud="https://a"
):
    caller = Caller(issuer=issuer, subject=subject, client_id=client_id, claims={"aud": aud})
    context_token = current_caller.set(caller)
    try:
        yield
    finally:
        current_caller.reset(context_token)


@pytest.fixture
def handle():
    with set_current_caller():
        return Handles(KEY).mint({"cart": "c_17"}, purpose="cart", ttl=60)


def test_handle_is_valid_for_owner_on_any_replica_with_same_key(handle, monkeypatch):
    monkeypatch.setenv("AUTHZ_HANDLE_KEY", f"{NEW_KEY},{KEY}\n")

    with set_current_caller(client_id="another app"):
        assert Handles().open(handle, purpose="cart") == {"cart": "c_17"}
        with pytest.raises(InvalidHandle):
            Handles(NEW_KEY).open(handle, purpose="cart")


@pytest.mark.parametrize(
    ("caller_overrides", "purpose"),
    [
        ({"subject": "u_bob"}, "cart"),
        ({"issuer": "https://other.example"}, "cart"),
        ({"aud": "https://b"}, "cart"),
        ({}, "upload"),
    ],
)
def test_handle_is_bound_to_user_issuer_resource_and_purpose(handle, caller_overrides, purpose):
    with (
        set_current_caller(**caller_overrides),
        pytest.raises(InvalidHandle, match="not valid for this caller"),
    ):
        Handles(KEY).open(handle, purpose=purpose)


def test_expired_handle_is_rejected(handle, clock):
    clock.advance_time(60)

    with set_current_caller(), pytest.raises(InvalidHandle, match="expired"):
        Handles(KEY, clock=clock).open(handle, purpose="cart")


def test_tampered_or_malformed_handle_is_rejected(handle):
    tampered_handles = [
        handle[:index] + "AB"[char == "A"] + handle[index + 1 :]
        for index, char in enumerate(handle)
    ]
    for invalid_handle in [
        *tampered_handles,
        "",
        "h_",
        "h_A",
        "é",
        f"{handle}=",
        f" {handle}",
        handle * 999,
        None,
    ]:
        with set_current_caller(), pytest.raises(InvalidHandle):
            Handles(KEY).open(invalid_handle, purpose="cart")


@pytest.mark.parametrize("key", [None, "short", [], [KEY, ""]])
def test_missing_or_weak_key_raises_configuration_error(key):
    with pytest.raises(ConfigurationError, match="AUTHZ_HANDLE_KEY"):
        Handles(key)


def test_mint_rejects_state_exceeding_handle_length_limit():
    with set_current_caller(), pytest.raises(ValueError, match="pass its ID instead"):
        Handles(KEY).mint("x" * MAX_HANDLE_LENGTH, purpose="cart")
