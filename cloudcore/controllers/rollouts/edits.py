"""When to read a rollout's objects again: edits that follow each other closely are one revision. No I/O."""

import math
from collections.abc import Mapping

from cloudcore.controllers.rollouts.snapshots import Snapshot
from cloudcore.controllers.rollouts.status import observed_from
from proto.items import Key

_QUIET_SECONDS = 3
_MAX_COLLECT_SECONDS = 30  # from the first edit, so that a stream of edits still makes revisions

Observed = Mapping[Key, str]  # the `observed_version` of each object that exists


def observed_in(snapshot: Snapshot) -> Observed:
    return {
        key: observed_from(key.kind, one.item.object_version.version, one.digest + one.authors)
        for key, one in snapshot.items()
    }


class Edits:
    def __init__(self, now: float) -> None:
        self.read_at = now  # when the next read is due
        self._cached: Observed | None = None
        self._read: Observed | None = None
        self._first_at: float | None = None
        self._quiet_at = now + _QUIET_SECONDS  # edits may have been under way when this process took over

    @property
    def is_collecting(self) -> bool:
        return self._first_at is not None

    def on_cache(self, cached: Observed, now: float) -> None:
        before, self._cached = self._cached, cached
        if before is not None and before != cached != self._read:
            self._on_edit(now)

    def request_read(self, at: float) -> None:
        """While edits are collected, the read waits for their end."""
        if not self.is_collecting:
            self.read_at = min(self.read_at, at)

    def is_settled(self, read: Observed, now: float) -> bool:
        """Whether objects that would make a new revision have been left alone for long enough. If not, it waits."""
        if not self.is_collecting and (now < self._quiet_at or read != self._cached):
            self._on_edit(now)
        return now >= self.read_at or not self.is_collecting

    def on_read(self, read: Observed) -> None:
        self._read, self._first_at, self.read_at = read, None, math.inf

    def _on_edit(self, now: float) -> None:
        self._first_at = now if self._first_at is None else self._first_at
        self.read_at = min(now + _QUIET_SECONDS, self._first_at + _MAX_COLLECT_SECONDS)
