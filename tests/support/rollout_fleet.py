"""A rollout's nodes without any server, and a clock that the test moves."""

from collections import Counter

from cloudcore.controllers.jobs.budget_waits import describe_waits
from cloudcore.controllers.jobs.schedule import NodeBudget
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.rollouts import status_text, transitions
from cloudcore.controllers.rollouts.changes import Changes
from cloudcore.controllers.rollouts.node_steps import NodeFacts
from cloudcore.controllers.rollouts.pods import Pod
from cloudcore.controllers.rollouts.progress import Progress
from cloudcore.controllers.rollouts.spec import RolloutSpec, Wave
from cloudcore.controllers.rollouts.state import Revision, RolloutState
from cloudcore.controllers.rollouts.status import Outcome, RolloutStatus
from cloudcore.desired.staged import Version
from cloudcore.ha.messages import RevisionReport
from cloudcore.kube.conditions import read_readiness
from proto.items import Key, make_item
from proto.selectors import Selector

PRICES, TILL = Key("v1/ConfigMap", "shop", "prices"), Key("apps/v1/DaemonSet", "shop", "till")
CANARY = Wave(Selector.parse("ring=canary"))


def snapshot(price, image):
    def version(key, **fields):
        metadata = {"namespace": key.namespace, "name": key.name, "uid": "uid"}
        return Version.of(make_item(key.kind, {"metadata": metadata, **fields}))

    template = {"metadata": {}, "spec": {"containers": [{"name": "main", "image": image}]}}
    return {PRICES: version(PRICES, data={"price": price}), TILL: version(TILL, spec={"template": template})}


def pod(uid="first", image="till:1", **fields):
    defaults = {"uses": {PRICES}, "mounts": {PRICES}, "images": {image}, "controller": "DaemonSet/till"}
    return Pod(Key("v1/Pod", "shop", uid), uid, pod_hash=image, **defaults | fields)


class Fleet:
    """Nodes whose names start with `canary` have that ring. An online node stores what it is given at once."""

    def __init__(self, *names, waves=(CANARY,), with_pods=True, **spec):
        self.spec = RolloutSpec((), (*waves, Wave()), **{"soak_seconds": 10, "timeout_seconds": 30} | spec)
        self.online = dict.fromkeys(names, True)
        self.pods = {name: [pod()] if with_pods else [] for name in names}
        self.pulled, self.refusals, self.released, self.deleted = {}, {}, set(), []
        self.snapshots = {1: snapshot("1", "till:1")}
        first = Revision(1, "", Outcome.COMPLETE, "", {"till": "till:1"})
        self.state, self.progress, self.now = RolloutState("uid", "", [], [first], 1, 1), Progress(), 0
        self.silent, self.answers = set(), Counter()
        self.budgets, self.link_bytes = {}, LinkBytes()
        self.live, self.is_open, self.is_paused = 1, True, False

    def edit(self, price="2", image="till:1"):
        self.live = number = len(self.snapshots) + 1
        self.snapshots[number] = snapshot(price, image)
        transitions.begin(self.state, Revision(number, "", Outcome.PROGRESSING, "", {"till": image}))
        return self

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            templates = {TILL: self.snapshots[self.live][TILL].digest}
            changes = Changes(self.state, self.snapshots, templates, restarts_pods=self.spec.restarts_pods)
            facts = {name: self._facts(name) for name in self.online}
            self.standing = self.progress.step(
                self.state,
                self.spec,
                facts,
                changes,
                self.now,
                is_paused=self.is_paused,
                is_open=self.is_open,
            )
            self.answers.update(set(self.standing.probe) - self.silent)
            self.deleted = sorted((node, one.uid) for node, one in self.standing.replace)
        return self

    def given(self):
        return {name: self.state.given_to(name) for name in self.online}

    @property
    def outcome(self):
        return self.state.current.outcome

    def status(self):
        facts = {name: self._facts(name) for name in self.online}
        status = status_text.with_nodes(
            RolloutStatus(), self.state, facts, self.progress.timers, self.standing
        )
        status = status_text.with_revisions(status, self.state, is_paused=False)
        around = status_text.Circumstances(budget_waits=describe_waits(self.standing.budget_waits))
        return status_text.with_conditions(status, 1, self.state, self.standing.waits_for, around)

    def readiness(self):
        return read_readiness({"conditions": self.status().conditions})

    def _facts(self, name):
        refusal = self.refusals.get(name, "")
        report = RevisionReport(
            self.state.given_to(name),
            not refusal,
            refusal,
            True,
            name not in self.released,
            self.answers[name],
        )
        labels = {"ring": "canary"} if name.startswith("canary") else {}
        return NodeFacts(
            labels,
            self.online[name],
            report,
            self.pods[name],
            pulled=self.pulled.get(name),
            budget=self.budgets.get(name, NodeBudget()),
            link_bytes=self.link_bytes,
        )
