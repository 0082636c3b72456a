"""Leaves containerd as a pull of the image would with `discard_unpacked_layers`: snapshots, documents and names.

A rebuilt layer has the right tar but not the registry's compressed bytes, so the manifest's blobs stay absent.
containerd needs them only to export or push the image.
"""

import asyncio
import io

from grpclib.const import Status

from bus.registry.documents import (
    OCI_INDEX,
    OCI_MANIFEST,
    Descriptor,
    ManifestOrIndex,
    digest_of,
    read_document,
)
from bus.registry.errors import ImageError
from edgecore.images.containerd.calls import ContainerdApi
from edgecore.images.containerd.content import add_labels, encode_descriptor, write_blob
from edgecore.images.containerd.leases import leased
from edgecore.images.containerd.snapshots import SNAPSHOT_LABEL, cri_snapshotter, lease_snapshot, unpack_layer
from edgecore.images.cri_queries import image_status
from edgecore.images.cri_wire import encode, map_entries
from edgecore.images.received import ReceivedImage
from proto.images.layers import chain_ids

_CONTENT_LABEL = "containerd.io/gc.ref.content."
_MANAGED_LABEL = "io.cri-containerd.image"
_LISTING_SECONDS = 30
_LISTING_POLL_SECONDS = 0.05


class LayerMissing(ImageError):
    """The image has no file for a layer whose snapshot containerd has removed since `unpacked_chain_ids`."""


async def import_image(endpoint: str, image: ReceivedImage) -> None:
    """Returns when CRI reports the image under its name. It can be repeated and cancelled. Raises ImageError."""
    snapshotter = await cri_snapshotter(endpoint)
    async with leased(endpoint) as api:
        snapshot = await _unpack(api, snapshotter, image)
        labels = {f"{SNAPSHOT_LABEL}{snapshotter}": snapshot} if snapshot else {}
        target, image_id = await _write_documents(api, image, labels)
        # A tag moves only once CRI has accepted the image.
        by_digest = str(image.reference._replace(tag="", digest=image.digest))
        for name in dict.fromkeys((by_digest, image_id, str(image.reference))):
            is_new = await _name(api, name, target)
            if not await _wait_listed(endpoint, name, image_id):
                if is_new:  # The kubelet would never see it, and so never collect it.
                    await api.call_unless(Status.NOT_FOUND, "Images/Delete", encode({1: name}))
                raise ImageError("containerd's CRI plugin does not accept the image: see containerd's log")


def _media_type(document: ManifestOrIndex) -> str:
    """Only OCI's documents may leave it out."""
    return document.media_type or (OCI_MANIFEST if document.config else OCI_INDEX)


async def _unpack(api: ContainerdApi, snapshotter: str, image: ReceivedImage) -> str:
    """Returns the name of the top snapshot, which is empty for an image without layers."""
    snapshots = ["", *chain_ids(image.diff_ids)]
    unpacked = len(image.diff_ids)
    while unpacked and not await lease_snapshot(api, snapshotter, snapshots[unpacked]):
        unpacked -= 1
    if missing := [diff_id for diff_id in image.diff_ids[unpacked:] if diff_id not in image.files]:
        raise LayerMissing(f"containerd no longer has the layer {missing[0]}")
    for position, diff_id in enumerate(image.diff_ids[unpacked:], unpacked):
        parent, chain_id = snapshots[position : position + 2]
        await unpack_layer(api, snapshotter, image.files[diff_id], diff_id, chain_id, parent)
    return snapshots[-1]


async def _write_documents(
    api: ContainerdApi, image: ReceivedImage, config_labels: dict[str, str]
) -> tuple[Descriptor, str]:
    """Each gets the labels by which the garbage collector finds the next. Returns the first one, and the id."""
    *bodies, config = image.documents
    descriptors: list[Descriptor] = []
    wanted = {image.digest}
    for body in bodies:
        document = read_document(body)
        descriptors.append(Descriptor(_digest_among(wanted, body), len(body), _media_type(document)))
        children = _children(document)
        await _write(api, descriptors[-1], body, children)
        wanted = set(children.values())
    image_id = _digest_among(wanted, config)
    await _write(api, Descriptor(image_id, len(config)), config, config_labels)
    return descriptors[0], image_id


def _children(document: ManifestOrIndex) -> dict[str, str]:
    """The labels that a pull gives it."""
    named = {"config": document.config} if document.config else {}
    named |= {f"l.{position}": layer for position, layer in enumerate(document.layers or ())}
    named |= {f"m.{position}": entry for position, entry in enumerate(document.manifests or ())}
    return {f"{_CONTENT_LABEL}{name}": child.digest for name, child in named.items()}


def _digest_among(digests: set[str], body: bytes) -> str:
    for algorithm in ("sha256:", "sha512:"):
        if (digest := digest_of(body, algorithm)) in digests:
            return digest
    raise ImageError("the image's documents do not name each other")


async def _write(api: ContainerdApi, descriptor: Descriptor, body: bytes, labels: dict[str, str]) -> None:
    await write_blob(api, descriptor, io.BytesIO(body))
    await add_labels(api, descriptor.digest, labels)


async def _name(api: ContainerdApi, name: str, target: Descriptor) -> bool:
    """Returns whether the name is new. One that exists keeps its other labels, such as a pin."""
    record = encode({1: name, 2: map_entries({_MANAGED_LABEL: "managed"}), 3: encode_descriptor(target)})
    if await api.call_unless(Status.ALREADY_EXISTS, "Images/Create", encode({1: record})):
        return True
    only_these = encode({1: ["target", f"labels.{_MANAGED_LABEL}"]})
    await api.call("Images/Update", encode({1: record, 2: only_these}))
    return False


async def _wait_listed(endpoint: str, name: str, image_id: str) -> bool:
    """CRI learns of a name from an event, a moment later."""
    for _ in range(round(_LISTING_SECONDS / _LISTING_POLL_SECONDS)):
        if (await image_status(endpoint, name)).id == image_id:
            return True
        await asyncio.sleep(_LISTING_POLL_SECONDS)
    return False
