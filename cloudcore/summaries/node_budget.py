"""A node's budget and its use, as the commands and the dashboard show them."""

from cloudcore.controllers.nodes.vitals import Vitals
from cloudcore.kube.node_budget import Budget, BudgetWait, Period, WaitReason
from proto.json_struct import JsonStruct

_WAITS_IN_BRIEF: dict[str, str] = {
    WaitReason.USED: "exhausted",
    WaitReason.USAGE_UNKNOWN: "its use is unknown",
    WaitReason.TRANSFER_WAITING: "a transfer waits",
    WaitReason.TRANSFER_TOO_LARGE: "a transfer is too large",
}


class BudgetUse(JsonStruct, frozen=True, omit_defaults=False):
    """With an `error`, the limit is 0 and the period means nothing."""

    text: str
    error: str
    limit_bytes: int
    period: Period
    period_end: int
    used_bytes: int | None  # None without vitals
    wait_reason: str  # these two are those of a true BudgetExhausted condition, or empty
    wait: str

    @property
    def brief(self) -> str:
        if self.error:
            return "invalid"
        share = "?" if self.used_bytes is None else self._percent(self.used_bytes)
        wait = f", {_WAITS_IN_BRIEF.get(self.wait_reason, 'waiting')}" if self.wait else ""
        return f"{share}% of {self.text}{wait}"

    def _percent(self, used_bytes: int) -> int:
        return 100 * used_bytes // self.limit_bytes if self.limit_bytes else 100


def budget_use(
    budget: Budget | None, wait: BudgetWait, vitals: Vitals | None, now: float
) -> BudgetUse | None:
    """The vitals are `as_of` now."""
    if budget is None:
        return None
    used_bytes = vitals.ip_bytes_in(budget.period).total if vitals else None
    period_end = int(budget.period_end(now).timestamp())
    return BudgetUse(
        budget.text, budget.error, budget.limit_bytes, budget.period, period_end, used_bytes, *wait
    )
