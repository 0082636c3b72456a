"""Checks the documents that cloudcore sends, as a pull from the registry would."""

from collections.abc import Sequence
from typing import NamedTuple

from bus.registry.documents import Descriptor, choose_manifest, digest_of, read_document
from bus.registry.errors import ImageError
from edgecore.images.image_config import read_config
from kubetether.logs import printable
from proto.images.exchange import MAX_LAYERS
from proto.work.image_names import ImageReference


class VerifiedImage(NamedTuple):
    digest: str  # of the first document
    manifest_digest: str
    documents: tuple[bytes, ...]
    layers: tuple[Descriptor, ...]
    diff_ids: tuple[str, ...]


def verify_documents(
    reference: ImageReference, documents: Sequence[bytes], platforms: Sequence[str]
) -> VerifiedImage:
    """Each document must be the one that the name, or the document before it, points to. Raises ImageError."""
    if len(documents) < 2:
        raise ImageError("cloudcore sent no manifest and config")
    *indexes, manifest_body, config_body = documents
    digest = manifest_digest = digest_of(documents[0], reference.digest or "sha256:")
    if reference.digest not in ("", digest):
        raise ImageError(f"the manifest does not match its digest {reference.digest}")
    platform_is_named = False
    for body, following in zip(indexes, documents[1:], strict=False):
        if (index := read_document(body)).config:
            raise ImageError("cloudcore sent a manifest in place of an index")
        entry = choose_manifest(index, platforms)
        _check(following, entry, "manifest")
        manifest_digest, platform_is_named = entry.digest, entry.platform is not None
    manifest = read_document(manifest_body)
    if manifest.config is None:
        raise ImageError("cloudcore sent an index in place of the manifest")
    _check(config_body, manifest.config, "config")
    platform, diff_ids = read_config(config_body)
    layers = manifest.layers or ()
    if len(diff_ids) != len(layers):
        raise ImageError(
            f"the manifest has {len(layers)} layers, and the config has {len(diff_ids)} diff_ids"
        )
    if len(layers) > MAX_LAYERS:
        raise ImageError(f"the image has more than {MAX_LAYERS} layers")
    if not platform_is_named and platform.architecture:
        # Configs often leave the variant out, so it decides nothing here.
        runnable = {tuple(name.split("/")[:2]) for name in platforms}
        if tuple(str(platform).split("/")[:2]) not in runnable:
            raise ImageError(
                f"the image is not built for {platforms[0]}; its platform is {printable(str(platform))}"
            )
    return VerifiedImage(digest, manifest_digest, tuple(documents), layers, diff_ids)


def _check(body: bytes, descriptor: Descriptor, what: str) -> None:
    if len(body) != descriptor.size or digest_of(body, descriptor.digest) != descriptor.digest:
        raise ImageError(f"the {what} does not match its digest {descriptor.digest} and its size")
