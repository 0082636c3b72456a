"""The simulated clock and cluster, and the invariants that are checked at every step."""

import itertools
import random
from contextlib import suppress

from cloudcore.desired.state import Assignment, DesiredState
from lab.simulation.fakes import Disk, InvariantViolation, Pipe
from lab.simulation.peers import NODE, SimulatedCloud, SimulatedEdge
from proto.capabilities import ALL_CAPABILITIES, CURRENT_TERMS
from proto.errors import BadFrame
from proto.items import Item, Key, KindInfo, ObjectVersion, make_item
from proto.transport.frames import NO_SESSION, Frame, FrameType

KINDS = ("v1/ConfigMap", "v1/Secret", "example.com/v1/Widget")
_MAX_STEPS = 200_000


class Simulation:
    def __init__(self, seed: int, edge_type: type[SimulatedEdge] = SimulatedEdge) -> None:
        self.rng = random.Random(seed)
        self.now = 0.0
        self.up, self.down = Pipe(self.rng), Pipe(self.rng)
        self.objects: dict[Key, Item] = {}
        self.needs: dict[Key, Key] = {}  # as a pod needs a ConfigMap
        self.edge_offer, self.cloud_capabilities = CURRENT_TERMS, ALL_CAPABILITIES  # from the next restart
        self._needed_from_start: set[Key] = set()  # what these need is older than they are
        self._contents: dict[Key, str] = {}
        self._numbers = itertools.count(1)
        self._ever_desired: set[bytes] = set()
        self._ever_stored: set[tuple[Key, ObjectVersion]] = set()
        self._ever_created: set[Key] = set()
        self._ever_deleted: set[Key] = set()
        self._on_disk: dict[Key, Item] = {}
        self._edge_type = edge_type
        self._steps = 0
        self.edge = edge_type(Disk(), self.rng)
        self.restart_cloud()

    def write(self, key: Key, size_bytes: int = 40, *, recreate: bool = False) -> None:
        """Create the object, or edit a few bytes of it."""
        old = None if recreate else self.objects.get(key)
        content = self._contents[key] if old else self.rng.randbytes(size_bytes // 2).hex()
        place = self.rng.randrange(len(content))
        self._contents[key] = content[:place] + self.rng.randbytes(4).hex() + content[place + 8 :]
        metadata = {
            "namespace": key.namespace,
            "name": key.name,
            "uid": old.object_version.uid if old else f"uid-{next(self._numbers)}",
            "resourceVersion": str(self.rng.randrange(10**6)),  # in no order, as after a restore
        }
        self.restore(make_item(key.kind, {"metadata": metadata, "data": self._contents[key]}))

    def rewrite(self, key: Key, size_bytes: int) -> None:
        """Gives the object wholly new content."""
        self._contents[key] = self.rng.randbytes(size_bytes // 2).hex()
        self.write(key, size_bytes)

    def restore(self, item: Item) -> None:
        if item.key not in self._ever_created and self.needs.get(item.key) in self.objects:
            self._needed_from_start.add(item.key)
        self._ever_created.add(item.key)
        self.objects[item.key] = item
        self._ever_desired.add(item.object_version.hash)
        if item.key.kind not in self.desired.frozen:
            self.desired.put(item)
            self.desired.add_key(self._assignment, item.key)
            if need := self.needs.get(item.key):
                self._assign_after(item.key, need)

    def _assign_after(self, key: Key, need: Key) -> None:
        if key not in self._pod_assignments:
            assignment = self._pod_assignments[key] = Assignment("pod", last=key)
            self.desired.add_key(assignment, need)
            self.desired.add_key(assignment, key)
            self.desired.add_node(assignment, NODE)

    def delete(self, key: Key) -> None:
        self.objects.pop(key, None)
        self._ever_deleted.add(key)
        if key.kind not in self.desired.frozen:
            self.desired.drop(key)

    def restart_cloud(self, unloaded: frozenset[str] = frozenset()) -> None:
        self.desired, self._assignment = DesiredState(), Assignment("everything")
        self._pod_assignments: dict[Key, Assignment] = {}
        self.cloud = SimulatedCloud(self.desired, self.rng, self.cloud_capabilities)
        for kind in KINDS:
            self.desired.register_kind(KindInfo(kind, "things", True))
        self.desired.add_node(self._assignment, NODE)
        self.desired.freeze(frozenset(KINDS))
        self.load(frozenset(KINDS) - unloaded)
        self.down.send(Frame(FrameType.RESET, NO_SESSION).encode(), self.now)

    def load(self, kinds: frozenset[str]) -> None:
        self.desired.freeze(self.desired.frozen - kinds)
        for item in list(self.objects.values()):
            if item.key.kind in kinds:
                self.restore(item)

    def restart_edge(self, disk: Disk | None = None) -> None:
        self.edge = self._edge_type(disk or self.edge.disk, self.rng, self.edge_offer)
        self._on_disk = dict(self.edge.disk.items)

    def disconnect(self) -> None:
        """The edge loses its connection to the broker, until `reconnect`."""
        for pipe in (self.up, self.down):
            pipe.cut = True
            pipe.drop_connection(self.now)

    def reconnect(self) -> None:
        for pipe in (self.up, self.down):
            pipe.cut = False
            pipe.drop_connection(self.now)
        self.edge.dialer.on_connected(self.now)

    @property
    def in_sync(self) -> bool:
        sync, session = self.cloud.sync, self.cloud.session
        return bool(
            self.edge.disk.items == self.objects
            and self.edge.disk.synced
            and sync
            and session
            and self.edge.dialer.session
            and self.edge.dialer.session.id == session.id
            and sync.stored == {key: item.object_version for key, item in self.objects.items()}
            and not any(True for _ in sync.pending())
            and not self.edge.disk.parts
            and self.edge.statuses.items() <= self.cloud.statuses.items()
            and self.edge.streams.is_quiet
            and self.cloud.streams.is_quiet
        )

    def converge(self, within_seconds: float) -> float:
        """Runs until the edge is in sync, and returns how long that took."""
        started = self.now
        self.run(0)
        while not self.in_sync:
            if self.now > started + within_seconds:
                raise InvariantViolation(f"not in sync {within_seconds} s after the last fault")
            self.run(0.25)
        return self.now - started

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        while True:
            for frame in self.cloud.poll(self.now):
                self.down.send(frame, self.now)
            for frame in self.edge.poll(self.now):
                self.up.send(frame, self.now)
            self._check()
            at = min(self.up.next_at, self.down.next_at, self.cloud.deadline, self.edge.deadline)
            if at > end:
                self.now = end
                return
            self.now = max(self.now, at)
            with suppress(BadFrame):
                if self.up.next_at <= self.now:
                    self.cloud.receive(self.up.take(), self.now)
                elif self.down.next_at <= self.now:
                    self.edge.dialer.receive(self.down.take(), self.now)

    def _check(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise InvariantViolation("the state machines spin without time passing")
        items = self.edge.disk.items
        if items != self._on_disk:
            for key, item in items.items():
                if item.object_version.hash not in self._ever_desired:
                    raise InvariantViolation(f"the edge stores a {key} that was never desired")
                if key in self._needed_from_start and key not in self._on_disk:
                    need = self.needs[key]
                    if need not in items and need not in self._ever_deleted:
                        raise InvariantViolation(f"{key} came before {need}, which it needs")
                self._ever_stored.add((key, item.object_version))
            for key in self._on_disk:
                if key not in items and key not in self._ever_deleted:
                    raise InvariantViolation(f"the edge removed {key}, which was never deleted")
            self._on_disk = dict(items)
        if self.cloud.sync:
            for key in self.cloud.sync.take_confirmed() or ():
                object_version = self.cloud.sync.stored.get(key)
                if object_version and (key, object_version) not in self._ever_stored:
                    raise InvariantViolation(f"the edge acked a {key} that it had not stored")
