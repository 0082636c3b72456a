"""Adds up the images that a node's jobs have pulled from registries, which are bytes that cloudcore does not carry.

A node repeats its reports in every session. So its vitals keep, beside the sum, how many images of each work item
are in that sum.
"""

from collections.abc import Iterable

from cloudcore.controllers.nodes.lease_writer import NodeLeaseWriter
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.desired.state import DesiredState
from proto.items import Key, is_frozen
from proto.messages import Report
from proto.work.prepull import PULL_KIND, read_pull_report

_MAX_UNCHECKED = 256  # work items of a node, while it is not known what work the node should hold
_MAX_IMAGES = 256  # of one work item


class DirectPulls:
    def __init__(self, desired: DesiredState, totals: TrafficTotals, leases: NodeLeaseWriter) -> None:
        self._desired = desired
        self._totals = totals
        self._leases = leases
        self._unchecked: dict[str, dict[str, list[int]]] = {}  # by node and work item: each image's bytes

    def on_report(self, node: str, report: Report) -> None:
        if report.kind != PULL_KIND:
            return
        try:
            sizes = [image.direct_bytes for image in read_pull_report(report.body).images[:_MAX_IMAGES]]
        except ValueError:
            return
        if any(sizes):
            unchecked = self._unchecked.setdefault(node, {})
            if len(unchecked) < _MAX_UNCHECKED or report.name in unchecked:
                unchecked[report.name] = sizes
            self.check(node)

    def on_kinds(self, _: Iterable[str]) -> None:
        for node in list(self._unchecked):
            self.check(node)

    def forget(self, node: str) -> None:
        self._unchecked.pop(node, None)

    def check(self, node: str, *_: object) -> None:
        """Counts what is new, and drops the work items that have ended."""
        before = self._totals.counted_pulls(node)
        if not (before or node in self._unchecked):
            return
        if not self._leases.is_restored(node) or is_frozen(PULL_KIND, self._desired.frozen):
            return
        counted, new_bytes = {name: count for name, count in before.items() if self._holds(node, name)}, 0
        for name, sizes in self._unchecked.pop(node, {}).items():
            if self._holds(node, name) and len(sizes) > (count := counted.get(name, 0)):
                new_bytes += sum(sizes[count:])
                counted[name] = len(sizes)
        if counted != before:
            self._totals.add_direct(node, new_bytes, counted)
        if new_bytes:
            self._leases.save_soon(node)

    def _holds(self, node: str, name: str) -> bool:
        return self._desired.get(node, Key(PULL_KIND, "", name)) is not None
