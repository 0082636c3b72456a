"""The two stream services for images over the link.

A node opens IMAGES_SERVICE with a request, and sends no data. cloudcore answers with one packed `Answer`:

    DescribeImage   `ImageDocuments`
    SendLayers      `LayerPlan`, and after it each entry's payload from its `offset`, in order
    either          `Refusal` or `BudgetWait`

Each request is authorized by itself, so that any replica can continue a transfer. cloudcore opens INVENTORY_SERVICE
with an empty request, and the node's data is one packed `Inventory`.
"""

from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from proto.compression import compress, decompress
from proto.limits import KIB, MAX_STREAM_CAUSE_CHARS, MIB

T = TypeVar("T")

IMAGES_SERVICE = "images"
INVENTORY_SERVICE = "image-inventory"

MAX_LAYERS = 256
MAX_LAYER_BYTES = 32 * 1024 * MIB  # of a blob, and of its tar
MAX_BASE_IMAGES = 32  # in one request
MAX_INVENTORY_IMAGES = 256
MAX_INVENTORY_DIGESTS = 8192  # of bases, and of snapshots
MAX_REQUEST_BYTES = 256 * KIB  # these three are sizes after unpacking
MAX_INVENTORY_BYTES = 2 * MIB
MAX_ANSWER_BYTES = 16 * MIB
LENGTH_BYTES = 4  # big-endian, before a packed answer or inventory

Digest = Annotated[str, Meta(pattern=r"\A(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\Z")]
_Name = Annotated[str, Meta(max_length=600)]
_Size = Annotated[int, Meta(ge=0, le=MAX_LAYER_BYTES)]
_Position = Annotated[int, Meta(ge=0, lt=MAX_LAYERS)]
_Positions = Annotated[tuple[_Position, ...], Meta(max_length=MAX_LAYERS)]
_Digests = Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)]
_Platforms = Annotated[tuple[Annotated[str, Meta(max_length=64)], ...], Meta(min_length=1, max_length=16)]
_Cause = Annotated[str, Meta(max_length=MAX_STREAM_CAUSE_CHARS)]


class _Struct(msgspec.Struct, frozen=True, array_like=True):
    """A later release may add fields at the end."""


class BaseImage(_Struct, frozen=True):
    """`image` is REGISTRY/REPOSITORY@DIGEST of one platform's manifest. The node has a base for each of `layers`."""

    image: _Name
    layers: _Positions


class PartialPayload(_Struct, frozen=True):
    """What arrived of an earlier `PlannedLayer`. Its `bases` let cloudcore choose the same recipe again."""

    diff_id: Digest
    digest: Digest
    received_bytes: _Size
    bases: _Digests = ()


class DescribeImage(_Struct, frozen=True, tag=1):
    """`platforms` are in the node's order of preference. It has the documents of the digest `known`, if any."""

    image: _Name
    platforms: _Platforms
    known: Digest | None = None


class SendLayers(_Struct, frozen=True, tag=2):
    """`digest` is that of the first of the `ImageDocuments`. `layers` are positions in the manifest."""

    image: _Name
    platforms: _Platforms
    digest: Digest
    layers: _Positions
    bases: Annotated[tuple[BaseImage, ...], Meta(max_length=MAX_BASE_IMAGES)] = ()
    partial: Annotated[tuple[PartialPayload, ...], Meta(max_length=MAX_LAYERS)] = ()


class ImageDocuments(_Struct, frozen=True, tag=1):
    """Byte for byte: any indexes, the manifest, and then the config. None if the name still has the `known` digest."""

    documents: Annotated[tuple[bytes, ...], Meta(max_length=6)]


class PlannedLayer(_Struct, frozen=True):
    """The payload is a recipe against the layers whose `diff_id`s are `bases`, or without bases the registry's blob.

    `digest` and `size_bytes` are the payload's, and `tar_bytes` is the size of the layer's tar.
    """

    position: _Position
    digest: Digest
    size_bytes: _Size
    tar_bytes: _Size
    offset: _Size = 0
    bases: _Digests = ()


class LayerPlan(_Struct, frozen=True, tag=2):
    layers: Annotated[tuple[PlannedLayer, ...], Meta(max_length=MAX_LAYERS)]

    @property
    def remaining_bytes(self) -> int:
        """Of the payloads, from their offsets."""
        return sum(layer.size_bytes - layer.offset for layer in self.layers)


class RefusalReason(StrEnum):
    DENIED = "denied"  # no job or pod of the node names the image, as far as this replica knows yet
    FAILED = "failed"  # asking again is unlikely to help
    TRANSIENT = "transient"
    CHANGED = "changed"  # the name has another digest now, so the node starts again with `DescribeImage`


class Refusal(_Struct, frozen=True, tag=3):
    reason: Annotated[str, Meta(max_length=32)]
    cause: _Cause


class BudgetWait(_Struct, frozen=True, tag=4):
    """cloudcore keeps the stream open and silent until the request may fit. When it closes, the node asks again."""

    cause: _Cause


class InventoryImage(_Struct, frozen=True):
    """`image` is as in `BaseImage`, and `digest` as in `SendLayers`. `diff_ids` are all of the config's."""

    image: _Name
    digest: Digest
    diff_ids: _Digests


class Inventory(_Struct, frozen=True):
    """What a node has. Of its `images`, the latest that came over the link is first.

    `bases` are `diff_id`s. `unpacked` has the chain ids of the runtime's snapshots, whose layers it does not fetch.
    `free_bytes` is what the data folder's disk can take under --max-used-percent, and `runtime_free_bytes` the same
    for the runtime's disk, if that is another.

    `adoptable` has those of `bases` that are still only blobs in containerd or the embedded store, with their sizes.
    The node makes a base of one when it needs it, and for one image of at most `base_limit_bytes`.
    """

    platforms: _Platforms
    images: Annotated[tuple[InventoryImage, ...], Meta(max_length=MAX_INVENTORY_IMAGES)] = ()
    bases: Annotated[frozenset[Digest], Meta(max_length=MAX_INVENTORY_DIGESTS)] = frozenset()
    unpacked: Annotated[frozenset[Digest], Meta(max_length=MAX_INVENTORY_DIGESTS)] = frozenset()
    partial: Annotated[tuple[PartialPayload, ...], Meta(max_length=MAX_LAYERS)] = ()
    free_bytes: Annotated[int, Meta(ge=0)] = 0
    runtime_free_bytes: Annotated[int, Meta(ge=0)] | None = None
    has_runtime: bool = False
    adoptable: Annotated[dict[Digest, _Size], Meta(max_length=MAX_INVENTORY_DIGESTS)] = {}
    base_limit_bytes: Annotated[int, Meta(ge=0)] = 0


Request = DescribeImage | SendLayers
Answer = ImageDocuments | LayerPlan | Refusal | BudgetWait

_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_answers: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(Answer)
_inventories = msgspec.msgpack.Decoder(Inventory)


def pack_request(request: Request) -> bytes:
    return compress(msgspec.msgpack.encode(request))


def pack_with_length(message: Answer | Inventory) -> bytes:
    packed = compress(msgspec.msgpack.encode(message))
    return len(packed).to_bytes(LENGTH_BYTES) + packed


def unpack_request(data: bytes) -> Request:
    """Raises ValueError, as the next two do. They take the bytes after the length."""
    return _unpack(_requests, data, MAX_REQUEST_BYTES)


def unpack_answer(data: bytes) -> Answer:
    return _unpack(_answers, data, MAX_ANSWER_BYTES)


def unpack_inventory(data: bytes) -> Inventory:
    return _unpack(_inventories, data, MAX_INVENTORY_BYTES)


def _unpack(decoder: "msgspec.msgpack.Decoder[T]", data: bytes, max_bytes: int) -> T:
    try:
        return decoder.decode(decompress(data, max_bytes=max_bytes))
    except RecursionError:  # in a field that it skips
        raise ValueError("it is nested too deeply") from None
