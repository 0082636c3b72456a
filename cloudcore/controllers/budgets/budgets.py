"""What is left of each served node's budget, and the transfers that use it or wait for it.

The count is the one in the node's vitals. Nothing is polled: the meter calls back once a node has moved a given
number of bytes.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from cloudcore.controllers.budgets.waits import (
    UNREAD_COUNT,
    InterruptedWait,
    Obstacle,
    WaitingTransfers,
    find_obstacle,
)
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.controllers.nodes.vitals import Vitals
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.kube.node_budget import Budget
from kubetether.handlers import Handlers
from kubetether.waiting import wait_at_most
from proto.traffic import stream_ip_bytes

_NOT_LOADED = "cloudcore has not yet read how much of its budget the node has used"
_MAX_ESTIMATE_ERROR = 0.25  # a slow link has more headers, and a lossy one repeats frames
_CLOCK_CHECK_SECONDS = 60.0  # periods are on the wall clock, which may be set


class Reservation:
    def __init__(self, payload_bytes: int, why_past: Callable[["Reservation"], str]) -> None:
        self._payload_bytes = payload_bytes
        self._sent_bytes = 0
        self._why_past = why_past
        self.ip_bytes = stream_ip_bytes(payload_bytes)
        self.queued_bytes = 0  # IP bytes that were written to the stream, and are not counted yet
        self.excess_bytes = 0  # that the count has beyond the estimate

    @property
    def uncounted_bytes(self) -> int:
        return self.ip_bytes - self._sent_ip_bytes + self.queued_bytes

    @property
    def _sent_ip_bytes(self) -> int:
        return self.ip_bytes * min(self._sent_bytes, self._payload_bytes) // max(self._payload_bytes, 1)

    def sent(self, payload_bytes: int) -> None:
        """Call it with the size of each part, before that is written to the stream."""
        before_bytes = self._sent_ip_bytes
        self._sent_bytes += payload_bytes
        self.queued_bytes += self._sent_ip_bytes - before_bytes

    def why_stop(self) -> str:
        """Empty unless the node is past its budget by more than this transfer's estimate was wrong."""
        return self._why_past(self)


@dataclass(slots=True)
class _NodeState:
    reservations: list[Reservation] = field(default_factory=list)
    image_bytes: int = 0  # this month's, when the reservations were last compared with the count
    waiting: WaitingTransfers = field(default_factory=WaitingTransfers)
    room: asyncio.Event = field(default_factory=asyncio.Event)  # set and replaced when there may be more


class NodeBudgets:
    def __init__(
        self,
        nodes: NodeCache,
        devices: DeviceRegistry,
        totals: TrafficTotals,
        is_loaded: Callable[[str], bool],
        is_unread: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`is_loaded` says whether this replica serves the node, and has asked for its stored count.

        `is_unread` says that the API server refused that.
        """
        self._nodes = nodes
        self._devices = devices
        self._totals = totals
        self._is_loaded = is_loaded
        self._is_unread = is_unread
        self._states: defaultdict[str, _NodeState] = defaultdict(_NodeState)
        self.changed = Handlers[str]()  # a transfer of this node began or ceased to wait, or has ended

    def why_not(self, node: str, payload_bytes: int = 0) -> str:
        """Empty if a stream with that payload fits. Without a payload: if the node is not past its budget."""
        if self._budget_of(node) and not self._is_loaded(node):
            return _NOT_LOADED
        obstacle = self._obstacle(node, stream_ip_bytes(payload_bytes))
        return obstacle.message if obstacle else ""

    def left_bytes(self, node: str) -> int | None:
        """IP bytes that are neither used nor reserved. None if the node has no budget."""
        if (budget := self._budget_of(node)) is None:
            return None
        if not self._is_loaded(node) or self._is_unread(node):
            return 0
        return max(0, budget.limit_bytes - self.used_bytes(node, budget) - self._reserved_bytes(node))

    def why_left_unknown(self, node: str) -> str:
        """Empty unless the node has a budget that cannot be read, or whose count is not."""
        budget = self._budget_of(node)
        is_unknown = budget and (budget.error or not self._is_loaded(node) or self._is_unread(node))
        return self.why_not(node) if is_unknown else ""

    def used_bytes(self, node: str, budget: Budget) -> int:
        return self._totals.in_period(node, budget.period).total

    async def wait_for_room(self, node: str, payload_bytes: int = 0) -> None:
        """Returns when `why_not` is empty. Meanwhile the Node's condition names a transfer that does not fit."""
        if not self.why_not(node, payload_bytes):
            return
        with self._waiting(node, stream_ip_bytes(payload_bytes)):
            while self.why_not(node, payload_bytes):
                await wait_at_most(self._states[node].room, self.seconds_to_check(node))

    @contextmanager
    def reserve(self, node: str, payload_bytes: int) -> Iterator[Reservation]:
        """Enter it right after `why_not` was empty, with no await between. Leave it once the stream has drained."""
        state = self._states[node]
        self._drop_interrupted(node)
        self._update_reservations(node)  # what was counted until now is not this transfer's
        reservation = Reservation(payload_bytes, partial(self._why_past, node))
        state.reservations.append(reservation)
        try:
            yield reservation
        finally:
            state.reservations.remove(reservation)
            self._wake(node)
            self.changed.notify(node)

    def obstacle(self, node: str) -> Obstacle | None:
        """What the Node's condition is to say. The node's count must be loaded."""
        return self._obstacle(node, self.waiting_bytes(node))

    def waiting_bytes(self, node: str) -> int:
        """The IP bytes of the largest transfer that waits, or 0. The vitals keep it for the next replica."""
        self._drop_interrupted(node)
        return state.waiting.needed_bytes if (state := self._states.get(node)) else 0

    def seconds_to_check(self, node: str) -> float:
        """How soon a wait may end although nothing happens."""
        budget, now = self._budget_of(node), time.time()
        period_seconds = budget.period_end(now).timestamp() - now if budget else math.inf
        return max(min(period_seconds, self._interrupted_seconds(node), _CLOCK_CHECK_SECONDS), 0.01)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and old.budget != (new and new.budget):
            self._drop_interrupted(old.name)
            self._wake(old.name)

    def on_restored(self, node: str, stored: Vitals | None) -> None:
        if stored and stored.waiting_transfer_bytes and (budget := self._budget_of(node)):
            wait = InterruptedWait(stored.waiting_transfer_bytes, budget.period_end(stored.written_at))
            self._states[node].waiting.interrupted = wait
        self._wake(node)

    def forget(self, node: str) -> None:
        """This replica no longer serves the node."""
        self._wake(node)
        self._states.pop(node, None)

    def _budget_of(self, node: str) -> Budget | None:
        return found.budget if (found := self._nodes.edges.get(node)) else None

    def _session_of(self, node: str) -> object | None:
        return self._devices.by_name[node].send if self._devices.is_connected(node) else None

    def _obstacle(self, node: str, needed_bytes: int) -> Obstacle | None:
        if (budget := self._budget_of(node)) is None:
            return None
        if self._is_unread(node):
            return UNREAD_COUNT
        used_bytes = self.used_bytes(node, budget)
        return find_obstacle(budget, used_bytes, self._reserved_bytes(node), needed_bytes, time.time())

    def _why_past(self, node: str, reservation: Reservation) -> str:
        left_bytes = 0
        if (budget := self._budget_of(node)) and self._is_loaded(node) and not budget.error:
            self._update_reservations(node)
            excess_bytes = min(reservation.excess_bytes, int(reservation.ip_bytes * _MAX_ESTIMATE_ERROR))
            left_bytes = budget.limit_bytes + excess_bytes - self.used_bytes(node, budget)
        return "" if left_bytes > 0 else self.why_not(node)

    def _reserved_bytes(self, node: str) -> int:
        self._update_reservations(node)
        state = self._states.get(node)
        return sum(reservation.uncounted_bytes for reservation in state.reservations) if state else 0

    def _update_reservations(self, node: str) -> None:
        """A reservation shrinks as its bytes reach the count, and not when they are only queued."""
        if (state := self._states.get(node)) and self._is_loaded(node):
            image_bytes = self._totals.this_month(node).images
            counted_bytes, state.image_bytes = max(0, image_bytes - state.image_bytes), image_bytes
            for reservation in state.reservations:
                part_bytes = min(counted_bytes, reservation.queued_bytes)
                reservation.queued_bytes -= part_bytes
                counted_bytes -= part_bytes
            for reservation in state.reservations:  # the count does not say whose they are
                reservation.excess_bytes += counted_bytes

    @contextmanager
    def _waiting(self, node: str, needed_bytes: int) -> Iterator[None]:
        if not needed_bytes:
            yield
            return
        waiting, session = self._states[node].waiting, self._session_of(node)
        waiting.open.append(needed_bytes)
        if waiting.interrupted and waiting.interrupted.needed_bytes <= needed_bytes:
            waiting.interrupted = None
        self.changed.notify(node)
        try:
            yield
        except asyncio.CancelledError:
            is_largest = not waiting.interrupted or waiting.interrupted.needed_bytes <= needed_bytes
            if is_largest and (budget := self._budget_of(node)):
                waiting.interrupted = InterruptedWait(needed_bytes, budget.period_end(time.time()))
                waiting.interrupted.on_stream_ended(session, time.monotonic())
            raise
        finally:
            waiting.open.remove(needed_bytes)
            self.changed.notify(node)

    def _interrupted_seconds(self, node: str) -> float:
        if (state := self._states.get(node)) and (wait := state.waiting.interrupted):
            self._drop_interrupted(node)
            if state.waiting.interrupted:
                return wait.seconds_left(self._session_of(node), time.monotonic())
        return math.inf

    def _drop_interrupted(self, node: str) -> None:
        """Once it would fit, its period has ended, or the node has not asked again."""
        state = self._states.get(node)
        if not (state and (wait := state.waiting.interrupted) and self._is_loaded(node)):
            return
        if (
            time.time() >= wait.period_end.timestamp()
            or wait.seconds_left(self._session_of(node), time.monotonic()) <= 0
            or not self._obstacle(node, wait.needed_bytes)
        ):
            state.waiting.interrupted = None

    def _wake(self, node: str) -> None:
        if state := self._states.get(node):
            state.room.set()
            state.room = asyncio.Event()
