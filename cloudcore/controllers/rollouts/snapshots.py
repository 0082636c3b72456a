"""A snapshot: the objects of one revision. No I/O."""

import hashlib
from collections.abc import Iterable, Mapping

import msgspec
import zstandard

from cloudcore.desired.staged import Version
from cloudcore.kube.resources import DAEMON_SETS
from proto.items import Key, read_item
from proto.json_struct import Json
from proto.limits import MIB

DAEMON_SET = DAEMON_SETS.item_kind
MAX_OBJECTS = 1000
MAX_BYTES = 16 * MIB

Snapshot = Mapping[Key, Version]


def pack(snapshot: Snapshot) -> bytes:
    """The stored form."""
    bodies = [(key, snapshot[key].item.body) for key in sorted(snapshot)]
    return zstandard.ZstdCompressor(write_checksum=True).compress(msgspec.msgpack.encode(bodies))


def unpack(packed: bytes) -> Snapshot:
    """Raises ValueError."""
    try:
        bodies = msgspec.msgpack.decode(zstandard.decompress(packed), type=list[tuple[Key, bytes]])
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    return {key: Version.of(read_item(key, body)) for key, body in bodies}


def id_of(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:20]


def digest_of(snapshot: Snapshot, key: Key) -> str:
    """Empty if the snapshot lacks the object."""
    return version.digest if (version := snapshot.get(key)) else ""


def differences(one: Snapshot, other: Snapshot) -> set[Key]:
    return {key for key in {*one, *other} if digest_of(one, key) != digest_of(other, key)}


def daemon_sets(keys: Iterable[Key]) -> list[Key]:
    return [key for key in keys if key.kind == DAEMON_SET]


def template_of(version: Version) -> Json:
    """A DaemonSet's pod template."""
    template: Json = msgspec.json.decode(version.item.body)["spec"]["template"]
    return template


def updates_on_delete(daemon_set: bytes) -> bool:
    return bool(msgspec.json.decode(daemon_set)["spec"]["updateStrategy"]["type"] == "OnDelete")
