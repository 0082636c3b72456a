"""Why bulk data waits for a node's budget, and which of its transfers do. No I/O."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from cloudcore.kube.conditions import timestamp
from cloudcore.kube.node_budget import Budget, WaitReason
from kubetether.sizes import format_size

_ASK_AGAIN_SECONDS = 5.0
_NEW_SESSION_SECONDS = 120.0  # a new replica may first have to make the payload again


class Obstacle(NamedTuple):
    """`cause` stays the same for as long as the wait does. `figures` change with every byte."""

    reason: WaitReason
    cause: str
    figures: str = ""

    @property
    def message(self) -> str:
        return self.cause + self.figures


UNREAD_COUNT = Obstacle(
    WaitReason.USAGE_UNKNOWN,
    "cloudcore cannot read how much of its budget the node has used, so images over the link and pods' API "
    "requests wait: let it list Leases in kube-node-lease",
)


def find_obstacle(
    budget: Budget, used_bytes: int, reserved_bytes: int, needed_bytes: int, now: float
) -> Obstacle | None:
    """All are IP bytes. With no `needed_bytes`, it asks only whether the node is past its budget."""
    if budget.error:
        return Obstacle(
            WaitReason.INVALID,
            f"{budget.error}; until then, images over the link and pods' API requests wait",
        )
    until = f"until {timestamp(budget.period_end(now))} or a larger budget"
    transfer = f"a transfer of {format_size(needed_bytes)}"
    used = f"{format_size(used_bytes)} of {format_size(budget.limit_bytes)} used"  # the budget may be in MB
    if needed_bytes > budget.limit_bytes > used_bytes:
        cause = f"{transfer} is larger than the whole budget of {budget.text}, and can never fit: raise the budget"
        return Obstacle(WaitReason.TRANSFER_TOO_LARGE, cause, f" (it is {format_size(budget.limit_bytes)})")
    if used_bytes >= budget.limit_bytes:
        cause = f"the budget of {budget.text} is used, so images over the link and pods' API requests wait {until}"
        if needed_bytes > budget.limit_bytes:
            cause += f"; {transfer} is larger than the whole budget, and can never fit"
        return Obstacle(WaitReason.USED, cause, f" ({used} when the wait began)")
    if needed_bytes and used_bytes + reserved_bytes + needed_bytes > budget.limit_bytes:
        cause = f"{transfer} does not fit in what is left of the budget of {budget.text}, and waits {until}"
        reserved = f" and {format_size(reserved_bytes)} reserved" if reserved_bytes else ""
        figures = f" ({used}{reserved} when the wait began)"
        return Obstacle(WaitReason.TRANSFER_WAITING, cause, figures)
    return None


@dataclass(slots=True)
class InterruptedWait:
    """A transfer whose stream ended while it waited. It counts until the node could have asked again."""

    needed_bytes: int
    period_end: datetime
    session: object = None  # the one in which `expires_at` was set
    expires_at: float = math.inf  # on the monotonic clock

    def on_stream_ended(self, session: object, now: float) -> None:
        self.session, self.expires_at = session, now + _ASK_AGAIN_SECONDS

    def seconds_left(self, session: object | None, now: float) -> float:
        """`session` is the node's present one, or None while it is offline."""
        if session is None:
            return math.inf
        if session is not self.session:
            self.session, self.expires_at = session, now + _NEW_SESSION_SECONDS
        return self.expires_at - now


@dataclass(slots=True)
class WaitingTransfers:
    open: list[int] = field(default_factory=list)  # the IP bytes that each needs
    interrupted: InterruptedWait | None = None

    @property
    def needed_bytes(self) -> int:
        """Of the largest, or 0."""
        return max([*self.open, self.interrupted.needed_bytes if self.interrupted else 0])
