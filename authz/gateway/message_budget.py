"""The memory budget of the messages that the bridge and the virtual servers buffer."""

from collections.abc import Hashable

from authz.common.memory_budget import MemoryBudget, Reservation
from authz.guard.identity import current_caller
from authz.guard.mcp.errors import GuardError, build_unavailable_error

MAX_BYTES_PER_USER = 80 << 20
MAX_TOTAL_BYTES = 128 << 20
BUDGET_REASON = "too_many_results"

_budget = MemoryBudget()


def get_current_user() -> Hashable:
    """Return the issuer and subject of the current request's caller, or None outside a request."""
    caller = current_caller.get(None)
    return caller and (caller.issuer, caller.subject)


def create_reservation(owner: Hashable = None) -> Reservation:
    """Return an empty reservation for `owner`, or else for the current user. Close it after use."""
    return Reservation(_budget, owner or get_current_user(), MAX_BYTES_PER_USER, MAX_TOTAL_BYTES)


def reserve_bytes(reservation: Reservation, byte_count: int) -> None:
    """Resize `reservation` to `byte_count`. Raise `GuardError` if the budget is exhausted."""
    if not reservation.resize(byte_count):
        raise build_budget_error()


def build_budget_error() -> GuardError:
    message = (
        f"Concurrent large messages are limited to {MAX_BYTES_PER_USER >> 20} MiB per user and "
        f"{MAX_TOTAL_BYTES >> 20} MiB in total. The call may have run. Try again shortly."
    )
    return build_unavailable_error(BUDGET_REASON, message)
