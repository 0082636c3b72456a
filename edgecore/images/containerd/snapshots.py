"""containerd's snapshots: for each layer of an image, the file system up to it, named by its chain id."""

from pathlib import PurePosixPath

from grpclib.const import Status

from bus.registry.documents import OCI_ZSTD_LAYER, Descriptor
from bus.registry.errors import ImageError
from edgecore.images.containerd.calls import LONG_TIMEOUT_SECONDS, ContainerdApi
from edgecore.images.containerd.content import encode_descriptor, write_blob
from edgecore.images.cri_queries import image_folder, runtime_version
from edgecore.images.cri_wire import encode
from edgecore.images.received import LayerFile
from kubetether.logs import printable

# With the snapshotter's name after it, the label by which an image's config keeps its top snapshot.
SNAPSHOT_LABEL = "containerd.io/gc.ref.snapshot."

_PLUGIN_TYPE = "io.containerd.snapshotter.v1"
_COMMITTED = 3


async def cri_snapshotter(endpoint: str) -> str:
    """The name of the snapshotter that CRI unpacks with. Raises ImageError, also for another runtime."""
    runtime, _ = await runtime_version(endpoint)
    if runtime != "containerd":
        raise ImageError(
            f"--images-over-link needs containerd, and the runtime at {endpoint} is "
            f"{printable(runtime, 40) or 'unnamed'}"
        )
    # CRI tells only the snapshotter's folder. That is named after it, unless the snapshotter exports another.
    folder = PurePosixPath(await image_folder(endpoint))
    if folder.name.startswith(f"{_PLUGIN_TYPE}."):
        return folder.name.removeprefix(f"{_PLUGIN_TYPE}.")
    plugins = await ContainerdApi(endpoint).call(
        "Introspection/Plugins", encode({1: f"type=={_PLUGIN_TYPE}"})
    )
    for plugin in plugins.messages(1):
        if (root := plugin.text_map(5).get("root")) and PurePosixPath(root) == folder:
            return plugin.text(2)
    raise ImageError(f"containerd does not tell which snapshotter uses {printable(str(folder), 200)}")


async def unpacked_chain_ids(endpoint: str) -> frozenset[str]:
    """An import needs no file for these layers. Raises ImageError."""
    request = encode({1: await cri_snapshotter(endpoint)})
    return frozenset(
        name
        for page in await ContainerdApi(endpoint).call_for_many("Snapshots/List", request)
        for info in page.messages(1)
        if info.integer(3) == _COMMITTED and (name := info.text(1)).startswith(("sha256:", "sha512:"))
    )


async def lease_snapshot(api: ContainerdApi, snapshotter: str, chain_id: str) -> bool:
    """Whether it exists. If so, it and its parents stay for as long as the lease."""
    resource = encode({1: chain_id, 2: f"snapshots/{snapshotter}"})
    await api.call("Leases/AddResource", encode({1: api.lease, 2: resource}))
    found = await api.call_unless(Status.NOT_FOUND, "Snapshots/Stat", encode({1: snapshotter, 2: chain_id}))
    return found is not None


async def unpack_layer(
    api: ContainerdApi, snapshotter: str, file: LayerFile, diff_id: str, chain_id: str, parent: str
) -> None:
    """containerd extracts the tar itself. What a failure leaves belongs only to the lease."""
    blob = Descriptor(file.digest, file.size_bytes, OCI_ZSTD_LAYER)
    try:
        source = file.path.open("rb")
    except OSError as error:
        raise ImageError(f"cannot read {file.path}: {error.strerror}") from None
    with source:
        await write_blob(api, blob, source)
    key = f"extract-{api.lease} {chain_id}"  # Some snapshotters know an unpack by this form.
    prepared = await api.call(
        "Snapshots/Prepare", encode({1: snapshotter, 2: key, 3: parent}), LONG_TIMEOUT_SECONDS
    )
    # Field 4 has the files synced, so that a power cut leaves no empty ones. Older versions skip it.
    request = encode({1: encode_descriptor(blob), 2: prepared.bodies(1), 4: True})
    extracted = (await api.call("Diff/Apply", request, LONG_TIMEOUT_SECONDS)).message(1).text(2)
    if extracted != diff_id:
        raise ImageError(f"containerd extracted {printable(extracted, 140)} for the layer {diff_id}")
    # Another import, or a pull, may have unpacked the same layer meanwhile.
    request = encode({1: snapshotter, 2: chain_id, 3: key})
    await api.call_unless(Status.ALREADY_EXISTS, "Snapshots/Commit", request, LONG_TIMEOUT_SECONDS)
