"""Puts a rollout's work on its nodes, and takes it off, through `Wanted`."""

from typing import Any

from cloudcore.rollout.errand import Work
from cloudcore.rollout.state import Phase, Rollout
from cloudcore.sync.wanted import Claim, Wanted
from proto.items import Key
from proto.work import make_work, work_info

# The nodes that hold each item, by whether it is the running one, and by round.
Holders = dict[tuple[bool, int], set[str]]


def holders_of(rollout: Rollout[Any, Any], *, standing: bool) -> Holders:
    holders: Holders = {}
    for name, slot in rollout.slots.items():
        if slot.phase is Phase.RUNNING or (standing and slot.phase is Phase.SUCCEEDED):
            holders.setdefault((slot.phase is Phase.RUNNING, slot.round), set()).add(name)
    return holders


def read_item_name(name: str) -> tuple[str, str]:
    """The job's UID and the round."""
    uid, _, number = name.rpartition(".")
    return uid, number


class Dispatch:
    def __init__(self, wanted: Wanted, owner: str, uid: str) -> None:
        self._wanted = wanted
        self._owner = owner
        self._uid = uid
        self._claims: dict[Key, Claim] = {}

    def place(self, holders: Holders, work: Work) -> None:
        placed = set()
        for (running, number), nodes in holders.items():
            if what := work.running if running else work.standing:
                item = make_work(what[0], f"{self._uid}.{number}", what[1])
                self._wanted.describe(work_info(item.key.kind))
                self._wanted.put(item)
                self._wanted.assign(self._claims.setdefault(item.key, Claim(self._owner)), nodes, {item.key})
                placed.add(item.key)
        self._withdraw(self._claims.keys() - placed)

    def withdraw(self) -> None:
        self._withdraw(set(self._claims))

    def _withdraw(self, keys: set[Key]) -> None:
        for key in keys:
            self._wanted.release(self._claims.pop(key))
            self._wanted.drop(key)
