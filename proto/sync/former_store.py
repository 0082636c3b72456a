"""What a node stored in its last session with this replica.

If the new Summary has the digest of that, no scan is needed. On a short contact with a large backlog, the scan
would otherwise take much of the link's time, and more with each contact.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from proto.items import Key, ObjectVersion
from proto.sync.digests import digest

_MAX_UNASSIGNED = 500  # in a session. More must be found by a scan, which bounds their memory

_Versions = Mapping[Key, ObjectVersion | None]  # None for a delete


def _by_kind(versions: _Versions) -> dict[str, dict[Key, ObjectVersion | None]]:
    by_kind: dict[str, dict[Key, ObjectVersion | None]] = defaultdict(dict)
    for key, version in versions.items():
        by_kind[key.kind][key] = version
    return by_kind


class FormerStore:
    def __init__(self, stored: _Versions, unacked: Iterable[_Versions]) -> None:
        """`unacked` are the batches that were in flight, in order. The edge may have committed the first few."""
        self._steps = [stored, *unacked]
        self._steps_by_kind: list[dict[str, dict[Key, ObjectVersion | None]]] = []
        self._unassigned_room = _MAX_UNASSIGNED

    def find(self, kind: str, wanted_digest: bytes, assigned: _Versions) -> dict[Key, ObjectVersion] | None:
        """The objects of the kind, if they had that digest after some batch."""
        self._steps_by_kind = self._steps_by_kind or [_by_kind(step) for step in self._steps]
        versions: dict[Key, ObjectVersion | None] = {}
        for step in self._steps_by_kind:
            if kind in step:
                versions |= step[kind]
                found = {key: version for key, version in versions.items() if version}
                if digest(found.items()) == wanted_digest:
                    self._unassigned_room -= len(found.keys() - assigned.keys())
                    return found if self._unassigned_room >= 0 else None
        return None
