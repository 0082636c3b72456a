"""Keeps each rollout's state and snapshots in Secrets in cloudcore's namespace, which every replica watches.

One watch carries them all, and a snapshot is written before the state that names it. So no replica sees a
revision without its objects. A save names the resourceVersion that it replaces, so a deposed leader's is refused.
The Secrets are named after the rollout and not its UID, so they still apply to one that was restored.
"""

import hashlib
import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
import zstandard

from cloudcore.controllers.rollouts import snapshots
from cloudcore.controllers.rollouts.snapshots import Snapshot
from cloudcore.controllers.rollouts.state import RolloutState
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Informer, Name
from cloudcore.kube.resources import SECRETS
from cloudcore.kube.secret_records import make_record, read_record
from kubetether.errors import UserError
from proto.json_struct import Json
from proto.limits import KIB

log = logging.getLogger(__name__)

_LABEL = "kubetether.io/edgerollout"
_ANNOTATION = "kubetether.io/edgerollout"  # its namespace and name, which a label could not hold
_STATE_TYPE = "kubetether.io/edgerollout-state"
_REVISION_TYPE = "kubetether.io/edgerollout-revision"
_PART_BYTES = 900 * KIB  # a Secret holds 1 MiB


class StoredState(NamedTuple):
    state: RolloutState | None  # None if it cannot be read
    version: str


class _Record(NamedTuple):
    rollout: Name
    name: str
    content: StoredState | bytes  # a part of a snapshot is bytes


def _prefix(rollout: Name) -> str:
    return f"edgerollout-{hashlib.sha256('/'.join(rollout).encode()).hexdigest()[:20]}"


def _part_name(rollout: Name, snapshot_id: str, number: int) -> str:
    return f"{_prefix(rollout)}-{snapshot_id}-{number}"


def _parse(secret: Json) -> _Record:
    metadata, is_state = secret["metadata"], secret["type"] == _STATE_TYPE
    namespace, _, name = metadata["annotations"][_ANNOTATION].partition("/")
    state, data = None, b""
    try:
        data = read_record(secret)["data"]
        if is_state:
            state = msgspec.json.decode(zstandard.decompress(data), type=RolloutState)
    except (KeyError, ValueError, zstandard.ZstdError, UserError) as error:
        log.warning("the Secret %s cannot be read: %s", metadata["name"], error)
    content = StoredState(state, metadata["resourceVersion"]) if is_state else data
    return _Record((namespace, name), metadata["name"], content)


class RolloutCache:
    """The stored states and snapshots, as the watch has shown them. Nothing may change what it returns."""

    def __init__(self, api: Api, system_namespace: str, on_change: Callable[[Name], None]) -> None:
        self.informer = Informer(
            api, SECRETS, _parse, self._changed, namespace=system_namespace, label_selector=_LABEL
        )
        self._namespace = system_namespace
        self._on_change = on_change
        self._secrets: dict[Name, set[str]] = {}
        self._unpacked: dict[Name, dict[str, Snapshot]] = {}

    def rollouts(self) -> Collection[Name]:
        return self._secrets.keys()

    def secrets_of(self, rollout: Name) -> set[str]:
        return set(self._secrets.get(rollout, ()))

    def state(self, rollout: Name) -> StoredState | None:
        content = self._content(_prefix(rollout))
        return content if isinstance(content, StoredState) else None

    def snapshot(self, rollout: Name, snapshot_id: str) -> Snapshot | None:
        """None if it is missing or damaged."""
        if (known := self._unpacked.get(rollout, {}).get(snapshot_id)) is not None:
            return known
        parts: list[bytes] = []
        while isinstance(part := self._content(_part_name(rollout, snapshot_id, len(parts))), bytes):
            parts.append(part)
        if snapshots.id_of(packed := b"".join(parts)) != snapshot_id:
            return None
        snapshot = self._unpacked.setdefault(rollout, {})[snapshot_id] = snapshots.unpack(packed)
        return snapshot

    def _content(self, name: str) -> StoredState | bytes | None:
        return record.content if (record := self.informer.objects.get((self._namespace, name))) else None

    def _changed(self, old: _Record | None, new: _Record | None) -> None:
        if new:
            self._secrets.setdefault(new.rollout, set()).add(new.name)
        elif old:
            self._secrets[old.rollout].discard(old.name)
            if not self._secrets[old.rollout]:
                del self._secrets[old.rollout]
        if record := new or old:
            self._forget_unused(record.rollout)
            self._on_change(record.rollout)

    def _forget_unused(self, rollout: Name) -> None:
        unpacked, stored = self._unpacked.pop(rollout, {}), self.state(rollout)
        if stored and (state := stored.state):
            used = {state.get(number).snapshot for number in state.in_use()}
            self._unpacked[rollout] = {one: unpacked[one] for one in used & unpacked.keys()}


class RolloutStore:
    """The leader's reads and writes of one rollout's Secrets."""

    def __init__(self, api: Api, system_namespace: str, rollout: Name) -> None:
        self._api = api
        self._namespace = system_namespace
        self._rollout = rollout
        self._state_name = _prefix(rollout)

    async def load(self) -> StoredState | None:
        found = await self._api.find(SECRETS.path(self._namespace, self._state_name))
        content = _parse(found).content if found else None
        return content if isinstance(content, StoredState) else None

    async def save(self, encoded_state: bytes, version: str) -> str:
        """`version` is empty for a first save. Returns the new one, and raises 409 if another was written."""
        secret = self._secret(self._state_name, _STATE_TYPE, zstandard.compress(encoded_state))
        if version:
            secret["metadata"]["resourceVersion"] = version
            written = await self._api.patch(SECRETS.path(self._namespace, self._state_name), secret)
        else:
            written = await self._api.create(SECRETS.path(self._namespace), secret)
        return str(written["metadata"]["resourceVersion"])

    async def save_snapshot(self, snapshot: Snapshot) -> str:
        """Returns its id."""
        packed = snapshots.pack(snapshot)
        snapshot_id = snapshots.id_of(packed)
        for number, start in enumerate(range(0, len(packed), _PART_BYTES)):
            name = _part_name(self._rollout, snapshot_id, number)
            secret = self._secret(name, _REVISION_TYPE, packed[start : start + _PART_BYTES])
            try:
                await self._api.create(SECRETS.path(self._namespace), secret)
            except ApiError as error:
                if error.status != 409:
                    raise
                await self._api.patch(SECRETS.path(self._namespace, name), secret)  # it may be damaged
        return snapshot_id

    async def delete_unused(self, secrets: Collection[str], state: RolloutState | None) -> None:
        """Deletes those of these Secrets that hold a snapshot which the saved state does not name."""
        used = {f"{self._state_name}-{one.snapshot}" for one in state.revisions} if state else set()
        for name in secrets:
            if name != self._state_name and name.rpartition("-")[0] not in used:
                await self._delete(name)

    async def delete_state(self, version: str) -> None:
        await self._delete(self._state_name, version)

    async def _delete(self, name: str, version: str | None = None) -> None:
        try:
            await self._api.delete(SECRETS.path(self._namespace, name), version=version)
        except ApiError as error:
            if not error.gone:
                raise

    def _secret(self, name: str, secret_type: str, data: bytes) -> Json:
        secret = make_record(name, secret_type, {"data": data})
        secret["metadata"]["labels"][_LABEL] = self._state_name.partition("-")[2]
        secret["metadata"]["annotations"] = {_ANNOTATION: "/".join(self._rollout)}
        return secret
