"""The bytes that pulls moved over the link, and those that they saved, as totals and in words. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from kubetether.sizes import format_size
from proto.json_struct import Json

_MAX_BYTES = 2**53  # whatever the nodes report, a total fits a status field


class Counted(Protocol):
    @property
    def moved_bytes(self) -> int: ...
    @property
    def saved_bytes(self) -> int: ...


class LinkBytes(NamedTuple):
    moved_bytes: int = 0
    saved_bytes: int = 0

    @classmethod
    def total(cls, parts: Iterable[Counted]) -> "LinkBytes":
        moved = saved = 0
        for part in parts:
            moved, saved = moved + part.moved_bytes, saved + part.saved_bytes
        return cls(min(moved, _MAX_BYTES), min(saved, _MAX_BYTES))

    @classmethod
    def from_status(cls, status: Json) -> "LinkBytes":
        return cls(status.get("bytesMoved") or 0, status.get("bytesSaved") or 0)

    def fields(self) -> dict[str, int]:
        """Empty if nothing came over the link, so that such a status keeps KubeEdge's shape."""
        return {"bytesMoved": self.moved_bytes, "bytesSaved": self.saved_bytes} if any(self) else {}

    def words(self) -> str:
        if not any(self):
            return ""
        return f"{format_size(self.moved_bytes)} moved over the link, {format_size(self.saved_bytes)} saved"
