"""A Node's byte budget, as its annotation gives it, and the condition that says when bulk data waits for it."""

import re
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Literal, NamedTuple

from cloudcore.kube.conditions import find_condition
from kubetether.logs import printable
from kubetether.sizes import size_in_bytes
from proto.json_struct import Json
from proto.sync.status_conditions import BUDGET_CONDITION

BUDGET_ANNOTATION = "kubetether.io/budget"

Period = Literal["day", "month"]

_MAX_CHARS = 64
_PARTS = re.compile(r"(.*?) ?(?:/|\bper |\ba |(?=daily|monthly)) ?([^/]*)")
_ZERO = re.compile(r"0+(\.0+)? ?([KMGT]i?)?B?")
_NO_LIMIT = re.compile(r"-1|unlimited|none|off|inf|infinite|infinity")
_PERIODS: dict[str, Period] = {
    **dict.fromkeys(("day", "d", "daily"), "day"),
    **dict.fromkeys(("month", "mo", "mon", "monthly"), "month"),
}


class WaitReason(StrEnum):
    """The reasons of a true BudgetExhausted condition."""

    USED = "BudgetUsed"
    INVALID = "InvalidBudget"
    USAGE_UNKNOWN = "UsageUnknown"
    TRANSFER_WAITING = "TransferWaiting"
    TRANSFER_TOO_LARGE = "TransferTooLarge"


class Budget(NamedTuple):
    """One that has an `error` allows no bytes."""

    text: str  # such as 200MB/month
    limit_bytes: int = 0
    period: Period = "month"
    error: str = ""

    def period_end(self, now: float) -> datetime:
        today = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        if self.period == "day":
            return today + timedelta(days=1)
        return (today.replace(day=1) + timedelta(days=31)).replace(day=1)


def read_budget(node: Json) -> Budget | None:
    text = (node["metadata"].get("annotations") or {}).get(BUDGET_ANNOTATION)
    return None if text is None else parse_budget(text)


def parse_budget(text: str) -> Budget:
    try:
        return _parse(" ".join(text.lower().split()).strip("\"' "))
    except ValueError as cause:
        shown = printable(text, _MAX_CHARS)
        remedy = (
            "write it like 200MB/month or 10MB/day, or for no limit remove it with "
            f"`kubectl annotate node NAME {BUDGET_ANNOTATION}-`"
        )
        return Budget(shown, error=f"the annotation {BUDGET_ANNOTATION} is '{shown}', but {cause}: {remedy}")


def _parse(text: str) -> Budget:
    if len(text) > _MAX_CHARS:
        raise ValueError("that is too long")
    if _NO_LIMIT.fullmatch(text.partition("/")[0].strip()):
        raise ValueError("no value stands for no limit")
    if not (parts := _PARTS.fullmatch(text)) or not parts[2]:
        raise ValueError("that names no period")
    if (period := _PERIODS.get(parts[2])) is None:
        raise ValueError("the period must be day or month")
    size = re.sub(r"bytes?$", "b", parts[1]).upper().replace("I", "i")
    if not (limit_bytes := size_in_bytes(size)) and not _ZERO.fullmatch(size):
        raise ValueError("the size must be a number such as 1.5, with a unit such as KB, MB, GB or MiB")
    if limit_bytes and size[-1].isdigit():
        raise ValueError("the size has no unit")
    if re.search(r"\.[0-9]{3}(?![0-9])", size):
        raise ValueError("a point before three digits could mean thousands or a fraction")
    return Budget(f"{size.replace(' ', '').removesuffix('B')}B/{period}", limit_bytes, period)


class BudgetWait(NamedTuple):
    """Both are empty unless bulk data waits."""

    reason: str = ""
    message: str = ""


def read_wait(node: Json) -> BudgetWait:
    condition = find_condition(node.get("status") or {}, BUDGET_CONDITION)
    if condition.get("status") != "True":
        return BudgetWait()
    return BudgetWait(condition.get("reason", ""), condition.get("message") or "its budget is exhausted")
