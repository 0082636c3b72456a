"""Has each node pull a DaemonSet's new images, with the work item of an ImagePrePullJob."""

import hashlib
from typing import NamedTuple

import msgspec

from cloudcore.controllers.jobs.dispatch import Dispatcher, WorkItem
from cloudcore.controllers.prepull.kind import PrePullKind
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.prepull.spec import PullSpec
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.spec import title_of
from cloudcore.controllers.rollouts.state import NodeRecord, Pull, RolloutState
from cloudcore.kube.informer import Name
from kubetether.logs import printable
from proto.items import Key
from proto.messages import Report
from proto.work.prepull import (
    MAX_REASON_LENGTH,
    PULL_KIND,
    PullAction,
    PullEvent,
    PullReport,
    read_pull_report,
)

_RETRIES = 1


class _Result(NamedTuple):
    failure: str
    link_bytes: LinkBytes


def _item_key(uid: str, record: NodeRecord) -> Key:
    digest = hashlib.sha256(msgspec.json.encode([record.goal, record.pull])).hexdigest()[:16]
    return Key(PULL_KIND, "", f"{uid}.{digest}")


class Pulls:
    def __init__(self, context: RolloutContext, rollout: Name) -> None:
        self._kind = PrePullKind(context.api, context.system_namespace)
        self._rollout = rollout
        self._dispatcher = Dispatcher(context.planned_work, title_of(rollout))
        self._specs: dict[Key, msgspec.Struct] = {}
        self._assigned: dict[str, Key] = {}
        self._results: dict[tuple[str, Key], _Result] = {}

    def result(self, state: RolloutState, node: str) -> str | None:
        """None until the node's pull has ended. Then why it failed, or empty."""
        return result.failure if (result := self._result(state, node)) else None

    def link_bytes(self, state: RolloutState, node: str) -> LinkBytes:
        return result.link_bytes if (result := self._result(state, node)) else LinkBytes()

    def _result(self, state: RolloutState, node: str) -> _Result | None:
        record = state.nodes.get(node)
        return self._results.get((node, _item_key(state.uid, record))) if record and record.pull else None

    def on_report(self, node: str, report: Report) -> bool:
        """Returns whether it is about a pull of this rollout."""
        key = Key(report.kind, "", report.name)
        if self._assigned.get(node) != key:
            return False
        try:
            pull = read_pull_report(report.body) if not report.refusal else PullReport()
            failures = [
                step.reason or "no cause given" for step in pull.steps if step.action != PullAction.SUCCESS
            ]
        except ValueError:
            pull, failures = PullReport(), ["the node's report cannot be read"]
        if report.refusal or failures or any(step.event == PullEvent.PULL for step in pull.steps):
            failure = printable(report.refusal or "".join(failures[:1]), MAX_REASON_LENGTH)
            self._results[node, key] = _Result(failure, LinkBytes.total(pull.images))
        return True

    async def assign(self, state: RolloutState | None) -> None:
        """The state must be saved. Any other pull is withdrawn."""
        items: dict[Key, tuple[Pull, set[str]]] = {}
        for node, record in state.nodes.items() if state else ():
            if state and record.pull:
                items.setdefault(_item_key(state.uid, record), (record.pull, set()))[1].add(node)
        self._specs = {
            key: self._specs.get(key) or await self._spec(pull) for key, (pull, _) in items.items()
        }
        self._assigned = {node: key for key, (_, nodes) in items.items() for node in nodes}
        self._results = {at: one for at, one in self._results.items() if self._assigned.get(at[0]) == at[1]}
        self._dispatcher.place(WorkItem(key, self._specs[key], nodes) for key, (_, nodes) in items.items())

    async def _spec(self, pull: Pull) -> msgspec.Struct:
        """As for a pod, a pull Secret that is missing is no failure, and the kubelet may collect the images."""
        namespace, name = self._rollout
        secrets = tuple((namespace, secret) for secret in pull.secrets)
        work = await self._kind.work(
            PullSpec(f"{namespace}/{name}", pull.images, ("disk",), _RETRIES, secrets, False)
        )
        return work.running[1]
