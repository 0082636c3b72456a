"""The images that one job, app or rollout needs, and on which nodes. No I/O.

A node releases what no list names. So where the nodes are in doubt, a need covers more of them.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cloudcore.controllers.prepull.status import TRUNCATION_MARK
from cloudcore.controllers.rollouts.pods import containers_of
from cloudcore.controllers.rollouts.snapshots import Snapshot, daemon_sets, template_of
from cloudcore.controllers.rollouts.state import Revision, RolloutState
from cloudcore.controllers.rollouts.status import Outcome
from proto.json_struct import Json
from proto.selectors import Selector

EVERY_NODE = Selector()


class Need(NamedTuple):
    images: frozenset[str]
    selector: Selector | None
    nodes: frozenset[str] = frozenset()  # besides those that the selector matches

    def covers(self, node: str, labels: Mapping[str, str]) -> bool:
        return node in self.nodes or (self.selector is not None and self.selector.matches(labels))


def images_on(node: str, labels: Mapping[str, str], needs: Iterable[Need]) -> tuple[str, ...]:
    return tuple(sorted({image for need in needs if need.covers(node, labels) for image in need.images}))


def job_need(job: Json) -> Need:
    """The status has the nodes and images of the run, whatever has happened to the labels and the spec since."""
    template, status = (job.get("spec") or {}).get("imagePrePullTemplate") or {}, job.get("status") or {}
    listed = status.get("nodeStatus") or []
    images = {one.get("image") for node in listed for one in node.get("imageStatus") or ()}
    images.update(template.get("images") or ())
    nodes = {*(template.get("nodeNames") or ()), *(node.get("nodeName", "") for node in listed)}
    selector = None
    if (spec := template.get("labelSelector")) is not None:
        is_truncated = TRUNCATION_MARK in status.get("reason", "")
        selector = EVERY_NODE if is_truncated else _selector(spec)
    return Need(frozenset(filter(None, images)), selector, frozenset(map(sys.intern, nodes)))


def app_need(app: Json) -> Need:
    spec, status = app.get("spec") or {}, app.get("status") or {}
    images = frozenset(filter(None, (spec.get("image"), status.get("image"))))
    return Need(images, _selector({"matchLabels": spec.get("nodeSelector")}))


def kept_revisions(state: RolloutState) -> list[Revision]:
    """Those that some node is sent or is about to be, and those that an undo may return to."""
    in_use = state.in_use()
    return [one for one in state.revisions if one.number in in_use or one.outcome is Outcome.COMPLETE]


def revision_needs(snapshot: Snapshot) -> list[Need]:
    specs = (template_of(snapshot[key])["spec"] for key in daemon_sets(snapshot))
    return [
        Need(
            frozenset(container["image"] for container in containers_of(spec)),
            _selector({"matchLabels": spec.get("nodeSelector")}),
        )
        for spec in specs
    ]


def _selector(spec: Json) -> Selector:
    try:
        return Selector.from_spec(spec)
    except ValueError:
        return EVERY_NODE
