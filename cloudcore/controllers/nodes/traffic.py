"""A node's estimated IP bytes in one day or month, by cause, as its vitals store them."""

from collections.abc import Iterator, Mapping

from msgspec import field
from msgspec.structs import replace

from proto.json_struct import JsonStruct
from proto.traffic import OTHER_KINDS, Cause

MAX_KINDS = 16
UNKNOWN = "unknown"
OBJECTS = "objects"


class Traffic(JsonStruct, frozen=True):
    """The other fields add up to `total`. Each `Cause` has a field of its name."""

    total: int = 0
    heartbeats: int = 0
    # By kind: the first `MAX_KINDS`, and then `OTHER_KINDS`.
    objects: dict[str, int] = field(default_factory=dict)
    status: int = 0
    readings: int = 0
    events: int = 0
    streams: int = 0
    api: int = 0
    images: int = 0
    work: int = 0
    calls: int = 0
    sessions: int = 0
    unknown: int = 0  # MQTT bytes that release 0.1.0 counted

    def plus(self, by_cause: Mapping[str, int]) -> "Traffic":
        objects, fields = dict(self.objects), {}
        for cause, count in by_cause.items():
            if isinstance(cause, Cause):
                fields[cause.value] = getattr(self, cause) + count
            else:
                has_room = len(objects) - (OTHER_KINDS in objects) < MAX_KINDS
                kind = cause if has_room or cause in objects else OTHER_KINDS
                objects[kind] = objects.get(kind, 0) + count
        return replace(self, total=self.total + sum(by_cause.values()), objects=objects, **fields)

    def parts(self) -> Iterator[tuple[str, str, int]]:
        """Each cause that has bytes, its kind if the cause is `OBJECTS`, and the bytes."""
        for cause in (*Cause, UNKNOWN):
            if count := getattr(self, cause):
                yield str(cause), "", count
        for kind, count in self.objects.items():
            yield OBJECTS, kind, count
