"""The images that containerd has pulled by itself. It keeps their layers' blobs, unless it is told to discard them."""

import asyncio
import errno
import io
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from bus.registry.documents import (
    MAX_DOCUMENT_BYTES,
    Descriptor,
    choose_manifest,
    native_platforms,
    read_document,
)
from bus.registry.errors import ImageError
from edgecore.images.containerd.calls import ContainerdApi
from edgecore.images.containerd.content import blob_sizes, read_blob, read_range
from edgecore.images.held import HeldBlob, HeldImage
from edgecore.images.image_config import read_config
from proto.limits import MIB
from proto.work.image_names import parse_reference

_MAX_DOCUMENTS = 6  # nested indexes, the manifest and the config
_READ_BYTES = MIB


class _Manifest(NamedTuple):
    digest: str
    layers: tuple[tuple[str, Descriptor], ...]  # each with its `diff_id`


_manifests: dict[str, _Manifest] = {}  # by the digest that a name stands for, which fixes all the rest
_rejected: set[str] = set()  # containerd's blobs are not ours to delete


async def held_images(endpoint: str) -> list[HeldImage]:
    """Those with a blob, in descending order of their names, which tends to put later versions first.

    Their blobs can be read only off the event loop. Raises ImageError.
    """
    api, loop = ContainerdApi(endpoint), asyncio.get_running_loop()
    targets, sizes = await _targets(api), await blob_sizes(api)
    for unused in _manifests.keys() - {digest for _, digest in targets}:
        del _manifests[unused]
    found = []
    for repository, digest in targets:
        if manifest := _manifests.get(digest) or await _read_manifest(api, digest):
            _manifests[digest] = manifest
            blobs = {
                diff_id: HeldBlob(
                    blob.size, partial(_open, api, blob, loop), partial(_rejected.add, blob.digest)
                )
                for diff_id, blob in manifest.layers
                if sizes.get(blob.digest) == blob.size and blob.digest not in _rejected
            }
            if blobs:
                diff_ids = tuple(diff_id for diff_id, _ in manifest.layers)
                found.append(HeldImage(f"{repository}@{manifest.digest}", digest, diff_ids, blobs))
    return found


async def _targets(api: ContainerdApi) -> list[tuple[str, str]]:
    """Each repository with each digest that a name in it stands for."""
    records = (await api.call("Images/List", b"")).messages(1)
    targets = []
    for name, digest in sorted((record.text(1), record.message(3).text(2)) for record in records):
        with suppress(ValueError):
            if str(reference := parse_reference(name)) == name:  # and so not an image's id
                targets.append((bool(reference.tag), reference.full_repository, digest))
    targets.sort(key=lambda target: target[0])
    return list(dict.fromkeys((repository, digest) for _, repository, digest in reversed(targets)))


async def _read_manifest(api: ContainerdApi, digest: str) -> _Manifest | None:
    """None if a document is missing, or the image is not one for this platform."""
    manifest_digest, layers = "", None
    for _ in range(_MAX_DOCUMENTS):
        if (body := await read_blob(api, digest, MAX_DOCUMENT_BYTES)) is None:
            break
        try:
            if layers is not None:
                return _Manifest(manifest_digest, tuple(zip(read_config(body)[1], layers, strict=True)))
            if (document := read_document(body)).config:
                manifest_digest, layers, digest = digest, document.layers or (), document.config.digest
            else:
                digest = choose_manifest(document, native_platforms()).digest
        except (ImageError, ValueError):
            break
    return None


def _open(api: ContainerdApi, blob: Descriptor, loop: asyncio.AbstractEventLoop) -> io.BufferedReader:
    return io.BufferedReader(_BlobReader(api, blob, loop), _READ_BYTES)


class _BlobReader(io.RawIOBase):
    """For a thread. The calls to containerd run on `loop`."""

    def __init__(self, api: ContainerdApi, blob: Descriptor, loop: asyncio.AbstractEventLoop) -> None:
        self._api = api
        self._blob = blob
        self._loop = loop
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (size_bytes := min(len(buffer), self._blob.size - self._offset)):
            return 0
        reading = read_range(self._api, self._blob.digest, self._offset, size_bytes)
        if (data := asyncio.run_coroutine_threadsafe(reading, self._loop).result()) is None:
            raise FileNotFoundError(errno.ENOENT, f"containerd has removed the blob {self._blob.digest}")
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
