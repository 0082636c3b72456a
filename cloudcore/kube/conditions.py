"""Status conditions, as `kubectl wait --for=condition=...` reads them."""

from datetime import UTC, datetime
from typing import Any

_MAX_MESSAGE_LENGTH = 32768


def timestamp(moment: datetime | None = None) -> str:
    """RFC 3339 in UTC, to the second. Without `moment`, now."""
    return (moment or datetime.now(UTC)).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def micro_timestamp() -> str:
    """Now, as a Lease wants it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def set_condition(
    conditions: list[dict[str, Any]] | None,
    type: str,
    status: bool | None,
    reason: str,
    message: str = "",
    *,
    generation: int | None = None,
    now: str | None = None,
) -> list[dict[str, Any]]:
    """Return a new list, which equals the old one if there is nothing to write. None is `Unknown`."""
    conditions = conditions or []
    spelled = "Unknown" if status is None else str(bool(status))
    old = next((condition for condition in conditions if condition.get("type") == type), None)
    since = old.get("lastTransitionTime") if old and old.get("status") == spelled else None
    new: dict[str, Any] = {
        "type": type,
        "status": spelled,
        "reason": reason,
        "message": message[:_MAX_MESSAGE_LENGTH],
        "lastTransitionTime": since or now or timestamp(),
    }
    if generation is not None:
        new["observedGeneration"] = generation
    return [new if condition is old else condition for condition in conditions] if old else [*conditions, new]
