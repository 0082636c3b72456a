"""What a template may read of a Node."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import msgspec

from cloudcore.kube.node_addresses import ADDRESS_ANNOTATIONS
from proto.sync.status_conditions import DEVICE_CONDITIONS_ANNOTATION
from proto.sync.status_overlay import NODE_ANNOTATIONS

# These follow what a device reports, so a device could choose their values. It can set no label.
DEVICE_ANNOTATIONS = frozenset({*ADDRESS_ANNOTATIONS, *NODE_ANNOTATIONS, DEVICE_CONDITIONS_ANNOTATION})


class Lookup(NamedTuple):
    source: Literal["name", "label", "annotation"]
    key: str = ""

    def __str__(self) -> str:
        return f"{self.source} {self.key}"


class NodeValues(NamedTuple):
    name: str
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}

    def get(self, lookup: Lookup) -> str | None:
        if lookup.source == "name":
            return self.name
        return (self.labels if lookup.source == "label" else self.annotations).get(lookup.key)

    def encode(self, lookups: Iterable[Lookup]) -> bytes:
        """Equal exactly if all these lookups give equal results."""
        return msgspec.json.encode([self.get(lookup) for lookup in lookups])


def readable_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in annotations.items() if name not in DEVICE_ANNOTATIONS}
