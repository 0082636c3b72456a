"""The checker's view of one edge: its store, what it has acked, and a watch on its local API."""

import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress

from lab.chaos.damage import WITHHOLDING, damage_byte
from lab.chaos.history import WatchHistory, WatchView
from lab.chaos.stores import StoreContent, StoredConfigMap, read_store
from lab.client import ApiError, Client
from lab.site import Edge

_WATCH_SECONDS = 2  # short, so that resuming is tried all the time
_RETRY_SECONDS = 0.1
_MAX_SNAPSHOTS = 100


class EdgeObserver:
    def __init__(
        self,
        edge: Edge,
        namespace: str,
        report_violation: Callable[[str], None],
        deleted_uids: Container[str],
    ) -> None:
        self._deleted_uids = deleted_uids
        self.edge = edge
        self.counts: Counter[str] = Counter()
        self._namespace = namespace
        self._report_violation = report_violation
        self._lock = threading.Lock()
        self._history: WatchHistory | None = None
        self._damaged: set[tuple[str, int]] = set()  # by name and local version
        self._losses = 0  # how many times the lab has replaced the store
        self._watched_after_losses = 0
        # The snapshots whose version the watch has not reached yet.
        self._snapshots: deque[StoreContent] = deque(maxlen=_MAX_SNAPSHOTS)
        self._acked: dict[tuple[str, str], int] = {}  # the highest version, by name and UID
        self._destroyed: dict[str, int] = {}  # the highest version that the lab took from the disk, by name

    def read(self, namespace: str = "") -> StoreContent | None:
        with self._lock:
            return read_store(self.edge.data_dir, namespace or self._namespace)

    def view(self) -> WatchView:
        with self._lock:
            return dict(self._history.view) if self._history else {}

    @contextmanager
    def losing_store(self) -> Iterator[None]:
        """Wraps the lab's own wiping of a stopped edge. Only what was on the disk may then be missing."""
        with self._lock:
            snapshot = read_store(self.edge.data_dir, self._namespace)
            for name, stored in snapshot.config_maps.items() if snapshot else ():
                self._destroyed[name] = max(stored.cloud_version, self._destroyed.get(name, 0))
            self._losses += 1
            self._snapshots.clear()
            yield

    def damage(self, place: str, rng: random.Random, then: Callable[[], None] = lambda: None) -> None:
        """Damages a ConfigMap of an edge that has no link, and checks what the edge serves after `then`.

        Nothing else reads the store meanwhile, so edgecore can repair a damaged name before it is audited.
        """
        with self._lock:
            before = read_store(self.edge.data_dir, self._namespace)
            stored_before = before.config_maps if before else {}
            intact = sorted(name for name, stored in stored_before.items() if not stored.damaged)
            target = rng.choice(intact) if intact else ""
            done = damage_byte(self.edge.data_dir, "v1/ConfigMap", target, place)
            if done and place in WITHHOLDING:
                self._damaged.add((target, stored_before[target].local_version))
            then()
            if done:
                withheld = stored_before.keys() - intact | ({target} if place in WITHHOLDING else set())
                self._check_served(
                    stored_before, withheld, f"after damage to the {place} of {target}, {self.edge.name}"
                )
                self.counts["damaged bytes checked"] += 1

    def audit(self, receipts: Mapping[tuple[str, str], int]) -> None:
        """`receipts` were read before this call, so every version in them must be on the disk by now."""
        with self._lock:
            for pair, version in receipts.items():
                if version > self._acked.get(pair, 0):
                    self._acked[pair] = version
                    self.counts["acks checked"] += 1
            if snapshot := read_store(self.edge.data_dir, self._namespace):
                self._check_acks(snapshot)
                if not self._snapshots or self._snapshots[-1].version != snapshot.version:
                    self._snapshots.append(snapshot)
            self._check_watch()

    def watch(self, stop: threading.Event) -> None:
        """Behaves like an informer: it relists only after a 410."""
        while not stop.is_set():
            losses = self._losses
            with suppress(OSError):
                if self.edge.running and self.edge.is_ready():
                    with Client(self.edge.kubeconfig) as api:
                        self._follow(api, losses)
            stop.wait(_RETRY_SECONDS)

    def _follow(self, api: Client, losses: int) -> None:
        path = f"/api/v1/namespaces/{self._namespace}/configmaps"
        history = self._history
        if history is None:
            history = WatchHistory(api.request("GET", path))
            with self._lock:
                self._history, self._watched_after_losses = history, losses
        query = f"resourceVersion={history.version}&timeoutSeconds={_WATCH_SECONDS}&allowWatchBookmarks=true"
        for event in api.watch(f"{path}?watch=true&{query}"):
            with self._lock:
                if event["type"] == "ERROR":
                    is_withheld = event["object"]["code"] == 503 and "withheld" in event["object"]["message"]
                    if is_withheld and self._damaged:
                        return
                    if event["object"]["code"] != 410:
                        self._report_violation(f"a watch on {self.edge.name} ended with {event['object']}")
                    self.counts["watches ended by 410"] += 1
                    self._history = None
                    return
                self._watched_after_losses = losses
                self.counts["watch events"] += event["type"] != "BOOKMARK"
                if problem := history.add(event):
                    self._report_violation(f"a watcher of {self.edge.name} missed a change: {problem}")

    def _check_served(
        self, stored_before: Mapping[str, StoredConfigMap], withheld: set[str], who: str
    ) -> None:
        def answer(kind: str, name: str) -> object:
            try:
                return self.edge.api.get(kind, name).get("data")
            except ApiError as error:
                return error.status

        answers = {name: answer("ConfigMap", name) for name in stored_before}
        # A batch that arrived just before the link broke may have changed or healed some objects since.
        after = read_store(self.edge.data_dir, self._namespace)
        for name, stored in stored_before.items():
            now = after.config_maps.get(name) if after else None
            if now.cloud_version != stored.cloud_version if now else stored.uid in self._deleted_uids:
                continue
            if stored.damaged and now and not now.damaged:
                continue
            if answers[name] != (503 if name in withheld else stored.data):
                what = "damaged" if name in withheld else "intact"
                self._report_violation(f"{who} answered {answers[name]!s:.40} for the {what} {name}")
        if status := answer("Node", self.edge.name):
            self._report_violation(f"{who} answered {status} for its Node")

    def _check_acks(self, snapshot: StoreContent) -> None:
        for (name, uid), version in list(self._acked.items()):
            stored = snapshot.config_maps.get(name)
            if stored and stored.cloud_version >= version:
                continue
            if uid in self._deleted_uids:
                del self._acked[name, uid]
            elif version > self._destroyed.get(name, 0):
                has = f"version {stored.cloud_version}" if stored else "none"
                self._report_violation(
                    f"{self.edge.name} acked version {version} of {name}, and its disk has {has}"
                )

    def _check_watch(self) -> None:
        history = self._history
        if history is None or self._watched_after_losses != self._losses:
            return
        while self._snapshots and self._snapshots[0].version <= history.version:
            snapshot = self._snapshots.popleft()
            if snapshot.version >= history.listed_at:
                self.counts["watch histories compared with the disk"] += 1
                on_disk, watched = view_of(snapshot), history.view_at(snapshot.version)
                # A first list leaves out what is withheld. A watcher that had already seen the object keeps it.
                for name, stored in snapshot.config_maps.items():
                    if (
                        stored.damaged or (name, stored.local_version) in self._damaged
                    ) and name not in history.listed:
                        watched.setdefault(name, on_disk[name])
                if differing := on_disk.items() ^ watched.items():
                    self._report_violation(
                        f"a watcher of {self.edge.name} missed a change: {sorted(differing)}"
                    )


def view_of(snapshot: StoreContent) -> WatchView:
    return {name: (stored.uid, stored.local_version) for name, stored in snapshot.config_maps.items()}
