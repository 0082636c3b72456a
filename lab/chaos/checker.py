"""Checks the guarantees against the API server, the edges' stores, local watches and the logs of commands."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path

from lab.chaos.edge_observer import EdgeObserver, view_of
from lab.chaos.rollout_checker import NAMES as STAGED_NAMES
from lab.client import Client
from lab.manifests import ended_status, is_ready
from lab.site import Edge

JOB_KINDS = ("ImagePrePullJob", "Pipeline")
STEPS = ("first", "second", "third")  # a pipeline's commands append these to <command_logs>/<pipeline>.<node>

_AUDIT_GAP_SECONDS = 0.5


class Checker:
    """`deleted_uids` has each object that anyone has tried to delete. A UID is added before the attempt."""

    def __init__(self, api: Client, edges: Iterable[Edge], deleted_uids: Container[str]) -> None:
        assert api.namespace
        self.violations: dict[str, None] = {}
        self.observers = {
            edge.name: EdgeObserver(edge, api.namespace, self.report_violation, deleted_uids)
            for edge in edges
        }
        self._api = api

    def report_violation(self, violation: str) -> None:
        self.violations[violation] = None

    def workers(self) -> list[Callable[[threading.Event], None]]:
        """Each needs a thread, and returns once the event is set."""
        return [self._keep_auditing, *(observer.watch for observer in self.observers.values())]

    def audit(self) -> None:
        receipts: dict[str, dict[tuple[str, str], int]] = {}
        with suppress(OSError):
            receipts = self._receipts()
        for name, observer in self.observers.items():
            observer.audit(receipts.get(name, {}))

    def out_of_sync(self) -> list[str]:
        """The edges whose ConfigMaps differ from the cluster's, on the disk or in what their watcher has seen."""
        desired = {
            metadata["name"]: (metadata["uid"], int(metadata["resourceVersion"]), found.get("data"))
            for found in self._api.list("ConfigMap")
            for metadata in [found["metadata"]]
        }
        behind = []
        for name, observer in self.observers.items():
            snapshot = observer.read()
            stored = snapshot.config_maps if snapshot else {}
            if {key: (one.uid, one.cloud_version, one.data) for key, one in stored.items()} != desired:
                behind.append(f"the store of {name}")
            elif snapshot and observer.view() != view_of(snapshot):
                behind.append(f"the watcher of {name}")
        return behind

    def unsettled(self) -> list[str]:
        """Jobs that have not ended, nodes that are not Ready, wrong receipts, and leftovers in stores."""
        found = [
            f"{kind} {job['metadata']['name']} has not ended"
            for kind in JOB_KINDS
            for job in self._api.list(kind)
            if not ended_status(job)
        ]
        desired = {
            (metadata["name"], metadata["uid"]): int(metadata["resourceVersion"])
            for metadata in (config_map["metadata"] for config_map in self._api.list("ConfigMap"))
        }
        receipts, staged = self._receipts(), {("v1/ConfigMap", name) for name in STAGED_NAMES}
        for name, observer in self.observers.items():
            if not is_ready(self._api.get("Node", name)):
                found.append(f"{name} is not Ready")
            if differing := receipts[name].items() ^ desired.items():
                found.append(f"the receipts of {name} differ in {sorted(differing)}")
            snapshot = observer.read()
            if not snapshot or snapshot.others - staged != {("v1/Node", name)}:
                found.append(f"besides ConfigMaps, {name} holds {snapshot and sorted(snapshot.others)}")
        return found

    def check_commands(self, command_logs: Path) -> int:
        """Checks that no command ran twice or was skipped. Returns how many ran."""
        runs = {path.name: Counter(path.read_text().split()) for path in command_logs.iterdir()}
        for run, steps in runs.items():
            for step, times in steps.items():
                if times > 1:
                    self.report_violation(f"the {step} command of {run} ran {times} times")
        for pipeline in self._api.list("Pipeline"):
            if ended_status(pipeline).get("phase") == "Succeed":
                for node in pipeline["spec"]["nodeNames"]:
                    run = f"{pipeline['metadata']['name']}.{node}"
                    if missing := set(STEPS) - set(runs.get(run, ())):
                        self.report_violation(f"{run} succeeded without the commands {sorted(missing)}")
        return sum(steps.total() for steps in runs.values())

    def _keep_auditing(self, stop: threading.Event) -> None:
        while not stop.wait(_AUDIT_GAP_SECONDS):
            self.audit()

    def _receipts(self) -> dict[str, dict[tuple[str, str], int]]:
        receipts: defaultdict[str, dict[tuple[str, str], int]] = defaultdict(dict)
        for receipt in self._api.list("ObjectSync"):
            node, _, uid = receipt["metadata"]["name"].rpartition(".")
            version = int(receipt.get("status", {}).get("objectResourceVersion") or 0)
            receipts[node][receipt["spec"]["objectName"], uid] = version
        return receipts
