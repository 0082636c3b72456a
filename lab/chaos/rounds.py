"""What the load has written under its rollout, and how far it has let each round of edits go. No I/O.

A round rewrites, creates or deletes every staged object, so each copy on a node names the round that it is from.
The load records each step before it takes it. So what a node was shown may be judged at any later time.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lab.client import Json

WAVES = 3


class Copy(NamedTuple):
    created_in: int  # the round; it tells an object from an earlier one of that name
    written_in: int

    @classmethod
    def of(cls, data: Json) -> "Copy":
        return cls(*(int(data[field]) for field in cls._fields))

    def as_data(self) -> dict[str, str]:
        return {field: str(value) for field, value in self._asdict().items()}


class Rounds:
    """Round 0 is what the rollout finds when it is created."""

    def __init__(self) -> None:
        self.objects: list[Mapping[str, Copy]] = []  # by round
        self._last_waves: list[int] = []  # by round: the last wave that may have it
        self._undone_through = -1

    def begin(self, objects: Mapping[str, Copy]) -> None:
        self._last_waves.append(1 if self.objects else WAVES)
        self.objects.append(objects)

    def release(self, wave: int) -> None:
        """Lets the latest round reach that wave."""
        self._last_waves[-1] = max(wave, self._last_waves[-1])

    def undo(self) -> None:
        self._undone_through = len(self.objects) - 1

    def judge_copy(self, wave: int, name: str, copy: Copy) -> str | None:
        """What is wrong with a node of that wave having it."""
        if wave <= (last_wave := self._last_waves[copy.written_in]):
            return None
        return f"has {name} of round {copy.written_in}, which was released only to wave {last_wave}"

    def judge_change(self, wave: int, name: str, old: Copy, new: Copy | None) -> str | None:
        """What is wrong with a node of that wave replacing or deleting its copy."""
        may_go_back = old.written_in <= self._undone_through
        if new:
            if may_go_back or new.written_in >= old.written_in:
                return None
            return f"went back from round {old.written_in} of {name} to round {new.written_in} with no undo"
        for number in range(0 if may_go_back else old.written_in, len(self.objects)):
            kept = self.objects[number].get(name)
            if wave <= self._last_waves[number] and not (kept and kept.created_in == old.created_in):
                return None
        return f"lost {name} of round {old.written_in}, whose deletion was not released to it"
