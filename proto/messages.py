"""The messages inside a session. docs/reference/protocol.md gives the same in tables.

A message is a msgpack array: its tag, then its fields in order. To stay readable by every release, a tag
is never reused, and a new field goes last and has a default.

A device is not trusted, so each type that it sends has a size in `UPWARD_BYTES`, and each of its fields a bound.
"""

import hashlib
from enum import IntEnum, StrEnum
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from proto.items import KindInfo
from proto.limits import (
    KIB,
    MAX_KINDS,
    MAX_LEAVES,
    MAX_NAME_CHARS,
    MAX_PATHS,
    MAX_STORE_ID_CHARS,
    MAX_TEXT_CHARS,
    MIB,
)

PROTOCOL_VERSION = 1

_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Word = Annotated[str, Meta(max_length=253)]
_Kind = Annotated[str, Meta(max_length=384, pattern="^[ -~]*$")]  # a group, a version and a Kind, in ASCII
_Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
_Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
_Digest = Annotated[bytes, Meta(max_length=16)]
_Key = Annotated[bytes, Meta(max_length=32)]


class Channel(IntEnum):
    """Messages are ordered within a channel. A channel with a lower number has priority."""

    CONTROL = 0
    REPORTS = 1
    SYNC = 2
    STREAMS = 3


class MessagePart(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    pass


class Message(MessagePart, frozen=True):
    channel: ClassVar[Channel] = Channel.CONTROL


class Hello(Message, frozen=True, tag=1):
    """The edge's first message. `protocol` is the highest version that it speaks."""

    protocol: _Number
    frame_key: _Key
    node: _Word
    agent: _Word
    instance: _Key = b""  # random for each process
    bundle: _Key = b""  # `bundle_digest` of the CAs that it trusts


def bundle_digest(bundle: bytes) -> bytes:
    return hashlib.sha256(bundle).digest()[:8]


class Welcome(Message, frozen=True, tag=2):
    """The cloud accepts the session. `protocol` is the version that both ends will speak."""

    protocol: int


class CloseReason(StrEnum):
    STOPPING = "stopping"  # the peer is shutting down: reconnect at once
    RESYNC = "resync"  # the store was replaced
    NODE_DELETED = "node-deleted"  # deleted while the device was connected: purge every object
    NODE_MISSING = "node-missing"
    DUPLICATE_IDENTITY = "twin"  # another device has this identity, and has the session
    WRONG_KEY = "wrong-key"
    BAD_PROTOCOL = "bad-protocol"


class Close(Message, frozen=True, tag=3):
    """The last message. `reason` is a `CloseReason`, or one that a later release added."""

    reason: _Word
    message: _Text = ""


class KubeletHealth(StrEnum):
    ALIVE = "alive"
    SILENT = "silent"


class Health(Message, frozen=True, tag=4):
    """The device's health. It is sent when a session opens, and when it changes."""

    store_error: _Text = ""
    clock: int | None = None  # its wall clock as this was sent, in seconds since 1970; any is possible
    kubelet: _Word = ""  # a `KubeletHealth`, or empty if no kubelet is known
    outbox: _Number = 0  # reports, kubelet statuses and events that wait to be sent


class Report(Message, frozen=True, tag=5):
    """The latest report on a work item that the node stores.

    `refusal`, if set, says why the node cannot do it.
    """

    channel = Channel.REPORTS

    kind: _Kind
    name: _Word
    body: Annotated[bytes, Meta(max_length=2 * MIB)] = b""
    refusal: _Text = ""


class Renewal(Message, frozen=True, tag=6):
    """A renewed certificate and CA bundle, both PEM. The edge saves them atomically, and starts a new
    handshake.
    """

    bundle: bytes
    certificate: bytes


class Request(Message, frozen=True, tag=7):
    """A call that needs the cloud's answer. The edge numbers its calls; `proto.rpc` has the bodies."""

    channel = Channel.REPORTS

    number: _Number
    call: _Word
    body: Annotated[bytes, Meta(max_length=512 * KIB)] = b""


class Reply(Message, frozen=True, tag=8):
    """`code` is an HTTP status. `body` is JSON below 300, and otherwise the cause as text."""

    channel = Channel.REPORTS

    number: int
    code: int
    body: bytes = b""


class Status(Message, frozen=True, tag=9):
    """The latest kubelet status of the Node or a pod.

    `data` is from `proto.sync.status_overlay.pack_status`.
    """

    channel = Channel.REPORTS

    kind: _Kind
    namespace: _Word
    name: _Word
    uid: _Word
    data: Annotated[bytes, Meta(max_length=512 * KIB)]


class SyncMessage(Message, frozen=True):
    channel = Channel.SYNC


class KindSummary(MessagePart, frozen=True):
    kind: _Kind
    digest: _Digest
    description_crc: _Number


class Summary(SyncMessage, frozen=True, tag=10):
    """A digest of each kind in the store. It is the first sync message, and is sent once in a session."""

    store_id: Annotated[str, Meta(max_length=MAX_STORE_ID_CHARS)]
    kinds: Annotated[tuple[KindSummary, ...], Meta(max_length=MAX_KINDS)]


class Inspect(SyncMessage, frozen=True, tag=11):
    """Asks for branches of one kind's hash tree, each named by a path of hex digits."""

    kind: str
    paths: tuple[str, ...]


class Leaf(MessagePart, frozen=True):
    namespace: _Word
    name: _Name
    uid: _Word
    hash: Annotated[bytes, Meta(min_length=32, max_length=32)]
    version: _Word


class Branch(MessagePart, frozen=True):
    """The digests of its 16 children or, for a small branch, its leaves."""

    children: Annotated[tuple[_Digest, ...], Meta(max_length=16)] = ()
    leaves: Annotated[tuple[Leaf, ...], Meta(max_length=MAX_LEAVES)] = ()


class Branches(SyncMessage, frozen=True, tag=12):
    kind: _Kind
    branches: Annotated[tuple[Branch, ...], Meta(max_length=MAX_PATHS)]


class Put(MessagePart, frozen=True):
    """`data` is a zstd frame. If `base` is set, the dictionary is the stored body whose hash starts with it."""

    kind: str
    namespace: str
    name: str
    hash: bytes
    data: bytes
    base: bytes = b""


class Delete(MessagePart, frozen=True):
    kind: str
    namespace: str
    name: str
    uid: str


class Batch(SyncMessage, frozen=True, tag=13):
    """One transaction for the store. `unloaded` and `retired` are as in `proto.sync.changes.Changes`."""

    number: int
    puts: tuple[Put, ...] = ()
    deletes: tuple[Delete, ...] = ()
    kinds: tuple[KindInfo, ...] = ()
    unloaded: frozenset[str] | None = None
    retired: tuple[str, ...] = ()


class Ack(SyncMessage, frozen=True, tag=14):
    """The batch is on disk, except for the puts at the `rejected` positions, which could not be unpacked."""

    number: _Number
    rejected: Annotated[tuple[_Number, ...], Meta(max_length=1000)] = ()


class OpenLog(Message, frozen=True, tag=20):
    """Requests a container's log. The edge may send `credit_bytes` of it before it receives a StreamCredit."""

    stream: int
    credit_bytes: int
    namespace: str
    pod: str
    uid: str
    container: str
    tail: int | None = None
    follow: bool = False
    previous: bool = False


class StreamCredit(Message, frozen=True, tag=21):
    stream: int
    credit_bytes: int


class StreamData(Message, frozen=True, tag=22):
    channel = Channel.STREAMS

    stream: _Number
    data: Annotated[bytes, Meta(max_length=256 * KIB)]


class StreamEnd(Message, frozen=True, tag=23):
    """Ends a stream. Either end may send it."""

    channel = Channel.STREAMS

    stream: _Number
    error: _Text = ""


MESSAGE_TYPES: tuple[type[Message], ...] = (
    Hello,
    Welcome,
    Close,
    Health,
    Report,
    Renewal,
    Request,
    Reply,
    Status,
    Summary,
    Inspect,
    Branches,
    Batch,
    Ack,
    OpenLog,
    StreamCredit,
    StreamData,
    StreamEnd,
)

# The types that cloudcore reads, and the largest size of each. That leaves room for a later release's fields.
UPWARD_BYTES: dict[type[Message], int] = {
    Hello: 16 * KIB,
    Close: 256 * KIB,
    Health: 256 * KIB,
    Report: 2 * MIB + 64 * KIB,
    Request: 576 * KIB,
    Status: 576 * KIB,
    Summary: MIB,
    Branches: 512 * KIB,
    Ack: 64 * KIB,
    StreamData: 320 * KIB,
    StreamEnd: 256 * KIB,
}
