"""Checks that no node is shown a revision that its wave was not given. It takes no fact from the rollout's status."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from lab.chaos.edge_observer import EdgeObserver
from lab.chaos.rounds import Copy, Rounds
from lab.client import Client

NAMESPACE = "chaos-staged"
ROLLOUT = "staged"
NAMES = tuple(f"staged-{number}" for number in range(5))

_GAP_SECONDS = 0.25
_WATCH_QUERY = "watch=true&timeoutSeconds=2&allowWatchBookmarks=true"


class RolloutChecker:
    """`waves` has the wave of each edge, from 1."""

    def __init__(
        self,
        api: Client,
        observers: Mapping[str, EdgeObserver],
        waves: Mapping[str, int],
        report_violation: Callable[[str], None],
    ) -> None:
        self.rounds = Rounds()
        self.waves = waves
        self.counts: Counter[str] = Counter()
        self._api = api.within(NAMESPACE)
        self._observers = observers
        self._report_violation = report_violation
        self._lock = threading.Lock()
        self._reached: set[tuple[int, int]] = set()  # each wave with each round that one of its nodes has had

    def workers(self) -> list[Callable[[threading.Event], None]]:
        """Each needs a thread, and returns once the event is set."""
        return [self._keep_auditing, *(partial(self._watch, node) for node in self.waves)]

    def has_latest(self, wave: int) -> bool:
        """Whether a node of that wave has exactly the latest round on its disk."""
        nodes = (node for node, its_wave in self.waves.items() if its_wave == wave)
        return any(self._read(node) == self.rounds.objects[-1] for node in nodes)

    def audit(self) -> None:
        """The disks are read after the copy is made, so an earlier wave's watcher need not be up to date."""
        with self._lock:
            reached = set(self._reached)
        for node in self.waves:
            self._read(node)
        for wave, number in reached:
            if number and wave > 1 and (wave - 1, number) not in self._reached:
                self._report_violation(f"wave {wave} had round {number} before any node of wave {wave - 1}")

    def unsettled(self) -> list[str]:
        """Once the latest round is released to all: the stores, receipts and status that do not show that."""
        live = {
            metadata["name"]: (metadata["uid"], int(metadata["resourceVersion"]), found["data"])
            for found in self._api.list("ConfigMap")
            for metadata in [found["metadata"]]
        }
        problems = []
        for node, observer in self._observers.items():
            snapshot = observer.read(NAMESPACE)
            stored = snapshot.config_maps if snapshot else {}
            if {name: (one.uid, one.cloud_version, one.data) for name, one in stored.items()} != live:
                problems.append(f"the staged objects of {node}")
        receipts = {
            (one["metadata"]["name"], one.get("status", {}).get("objectResourceVersion"))
            for one in self._api.list("ObjectSync")
        }
        wanted = {(f"{node}.{uid}", str(version)) for node in self.waves for uid, version, _ in live.values()}
        if differing := receipts ^ wanted:
            problems.append(f"the receipts of staged objects differ in {sorted(differing, key=str)}")
        status = self._api.get("EdgeRollout", ROLLOUT)["status"]
        if (status["phase"], status["healthy"]) != ("Complete", len(self.waves)):
            problems.append(f"the rollout is not complete: {status['conditions']}")
        return problems

    def _keep_auditing(self, stop: threading.Event) -> None:
        while not stop.wait(_GAP_SECONDS):
            self.audit()

    def _read(self, node: str) -> dict[str, Copy]:
        snapshot = self._observers[node].read(NAMESPACE)
        stored = snapshot.config_maps if snapshot else {}
        copies = {name: Copy.of(one.data) for name, one in stored.items() if one.data}
        self._on_copies(node, copies)
        return copies

    def _watch(self, node: str, stop: threading.Event) -> None:
        """It resumes after a restart of the edge, so it also gets the versions that no reading of the disk saw."""
        edge, path = self._observers[node].edge, f"/api/v1/namespaces/{NAMESPACE}/configmaps"
        version, view = "", dict[str, Copy]()
        while not stop.wait(_GAP_SECONDS):
            if not (edge.running and edge.is_ready()):
                continue
            with suppress(OSError), Client(edge.kubeconfig) as api:
                if not version:
                    listing = api.request("GET", path)
                    version = listing["metadata"]["resourceVersion"]
                    view = {one["metadata"]["name"]: Copy.of(one["data"]) for one in listing["items"] or ()}
                    self._on_copies(node, view)
                for event in api.watch(f"{path}?{_WATCH_QUERY}&resourceVersion={version}"):
                    if event["type"] == "ERROR":
                        version = ""
                        break
                    found = event["object"]
                    version = found["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        new = None if event["type"] == "DELETED" else Copy.of(found["data"])
                        self._on_change(node, view, found["metadata"]["name"], new)

    def _on_change(self, node: str, view: dict[str, Copy], name: str, new: Copy | None) -> None:
        if old := view.pop(name, None):
            self._report(node, self.rounds.judge_change(self.waves[node], name, old, new))
        if new:
            view[name] = new
            self._on_copies(node, {name: new})
        with self._lock:
            self.counts["changes of staged objects checked"] += 1

    def _on_copies(self, node: str, copies: Mapping[str, Copy]) -> None:
        for name, copy in copies.items():
            self._report(node, self.rounds.judge_copy(self.waves[node], name, copy))
            with self._lock:
                self._reached.add((self.waves[node], copy.written_in))

    def _report(self, node: str, problem: str | None) -> None:
        if problem:
            self._report_violation(f"{node}, in wave {self.waves[node]}, {problem}")
