"""The leader's copy of one rollout's state and snapshots, and the changes that the cluster's objects cause in them."""

from collections.abc import Mapping, Set

import msgspec

from cloudcore.controllers.rollouts import transitions
from cloudcore.controllers.rollouts.capture import read_pod_hashes
from cloudcore.controllers.rollouts.snapshots import Snapshot, daemon_sets, differences, digest_of
from cloudcore.controllers.rollouts.state import Revision, RolloutState
from cloudcore.controllers.rollouts.status import Outcome
from cloudcore.controllers.rollouts.store import RolloutStore
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import timestamp
from cloudcore.kube.status import VersionTracker
from proto.items import Key


async def new_revision(api: Api, store: RolloutStore, number: int, live: Snapshot) -> Revision:
    """Saves its snapshot."""
    pod_hashes = await read_pod_hashes(api, live, daemon_sets(live))
    return Revision(number, timestamp(), Outcome.COMPLETE, await store.save_snapshot(live), pod_hashes)


class History:
    def __init__(
        self, api: Api, store: RolloutStore, state: RolloutState, snapshots: dict[int, Snapshot], version: str
    ) -> None:
        """`version` is that of the state's Secret, or empty if there is none."""
        self.state = state
        self.snapshots = snapshots  # by revision
        self._api = api
        self._store = store
        self._version = version
        self._was_cached = bool(version)
        self._versions = VersionTracker()
        self._versions.latest(version)
        self._saved = msgspec.json.encode(state, order="deterministic") if version else b""

    def is_current(self, cached_version: str) -> bool:
        """False once the watch has shown another writer's state, as after a restore, or the state's deletion."""
        if not cached_version:
            return not self._was_cached
        self._was_cached = True
        return self._versions.latest(cached_version) == self._version

    def is_cached(self, cached_version: str) -> bool:
        return cached_version == self._version

    async def save(self, *, force: bool = False) -> bool:
        """Returns whether there was anything to save. After an error, this object must be dropped."""
        encoded = msgspec.json.encode(self.state, order="deterministic")
        if encoded == self._saved and not force:
            return False
        self._version, self._saved = await self._store.save(encoded, self._version), encoded
        self._versions.record(self._version)
        self.snapshots = {one.number: self.snapshots[one.number] for one in self.state.revisions}
        return True

    def recent(self) -> list[Snapshot]:
        """Those in use, and the one that the phase is about."""
        return [self.snapshots[number] for number in self.state.in_use() | {self.state.revision}]

    async def reselect(self, adopted: Snapshot, released: Set[Key]) -> None:
        """Changes every revision, so that neither a wave nor an undo moves a node on account of these objects."""
        wanted = {
            number: {key: one for key, one in before.items() if key not in released} | dict(adopted)
            for number, before in self.snapshots.items()
        }
        revised = {number: one for number, one in wanted.items() if differences(self.snapshots[number], one)}
        pod_hashes = await read_pod_hashes(self._api, adopted, daemon_sets(adopted)) if revised else {}
        ids = {number: await self._store.save_snapshot(snapshot) for number, snapshot in revised.items()}
        for number, snapshot in revised.items():
            revision, self.snapshots[number] = self.state.get(number), snapshot
            hashes = revision.pod_hashes | pod_hashes
            revision.snapshot = ids[number]
            revision.pod_hashes = {key.name: hashes[key.name] for key in daemon_sets(snapshot)}

    async def begin(self, live: Snapshot) -> None:
        """Makes these objects a new revision, and starts it."""
        state = self.state
        revision = await new_revision(self._api, self._store, state.revisions[-1].number + 1, live)
        revision.changes = transitions.describe_changes(self.snapshots[state.stable], live)
        self.snapshots[revision.number] = live
        transitions.begin(state, revision)

    def set_pod_hashes(self, live: Snapshot, pod_hashes: Mapping[str, str]) -> None:
        """Kubernetes may give an old template a new hash, as after its upgrade or the loss of a ControllerRevision."""
        for key in daemon_sets(live):
            for revision in self.state.revisions:
                if digest_of(self.snapshots[revision.number], key) == live[key].digest:
                    revision.pod_hashes = revision.pod_hashes | {key.name: pod_hashes[key.name]}

    def agreeing(self, key: Key, live: Snapshot) -> tuple[int, ...]:
        """The revisions in use that agree with the cluster on this object."""
        numbers = sorted(self.state.in_use())
        return tuple(
            number for number in numbers if digest_of(self.snapshots[number], key) == digest_of(live, key)
        )
