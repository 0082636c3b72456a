"""Manifests and indexes, in Docker's and OCI's forms, and the choice of a platform.

A digest becomes a file name and part of a URL, so decoding accepts only a well-formed one.
"""

import hashlib
import platform
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import msgspec

from bus.registry.errors import ImageError
from kubetether.logs import printable
from proto.json_struct import JsonStruct

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_ZSTD_LAYER = "application/vnd.oci.image.layer.v1.tar+zstd"
MEDIA_TYPES = (
    OCI_INDEX,
    OCI_MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
MAX_DOCUMENT_BYTES = 4 << 20
DIGEST_PATTERN = r"\A(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\Z"

_ARCHITECTURES = {
    "x86_64": "amd64",
    "x86-64": "amd64",
    "aarch64": "arm64",
    "armhf": "arm",
    "armel": "arm",
    "i386": "386",
    "i686": "386",
    "loongarch64": "loong64",
}
_IMPLIED_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}
_32_BIT_MACHINES = {"aarch64": "armv8l", "x86_64": "i686"}


class Platform(JsonStruct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def __str__(self) -> str:
        """The normal form. containerd treats names such as aarch64, arm64/8 and arm64/v8.0 as equal."""
        written = self.architecture.lower()
        architecture = _ARCHITECTURES.get(written, written)
        implied = "v6" if written == "armel" else _IMPLIED_VARIANTS.get(architecture)
        variant = re.sub(r"^v?(\d+)(?:\.0)?$", r"v\1", self.variant.lower()) or implied
        return "/".join(filter(None, (self.os.lower(), architecture, variant)))


class Descriptor(JsonStruct, frozen=True):
    digest: Annotated[str, msgspec.Meta(pattern=DIGEST_PATTERN)]
    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)]
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


Descriptors = Annotated[tuple[Descriptor, ...], msgspec.Meta(max_length=10_000)]


class ManifestOrIndex(JsonStruct, frozen=True):
    """A manifest if it has a config, else an index."""

    schema_version: int
    media_type: str = ""
    config: Descriptor | None = None
    layers: Descriptors | None = None
    manifests: Descriptors | None = None

    @property
    def blobs(self) -> list[Descriptor]:
        return [self.config, *(self.layers or ())] if self.config else []


def read_document(body: bytes) -> ManifestOrIndex:
    try:
        document = msgspec.json.decode(body, type=ManifestOrIndex)
    except (ValueError, RecursionError) as error:
        raise ImageError(f"the manifest cannot be read: {printable(str(error))}") from None
    if document.schema_version != 2:
        raise ImageError("the manifest is not of schema 2; push the image again with a current tool")
    if (document.config is None) == (document.manifests is None):
        raise ImageError("the manifest describes neither one image nor a list of images")
    return document


def digest_of(body: bytes, like: str = "sha256:") -> str:
    algorithm = like.partition(":")[0]
    return f"{algorithm}:{hashlib.new(algorithm, body).hexdigest()}"


def runnable_platforms(machine: str, bits: int) -> list[str]:
    """The platforms that a machine can run, in containerd's order: its own, then its 32-bit forms.

    `bits` is the word size of user space, since small boards often run 32-bit programs on a 64-bit kernel.
    """
    if bits == 32:
        machine = _32_BIT_MACHINES.get(machine, machine)
    if arm := re.match(r"armv(\d)", machine):
        return [f"linux/arm/v{version}" for version in range(int(arm[1]), 4, -1)]
    fallbacks = runnable_platforms(machine, 32) if machine in _32_BIT_MACHINES else []
    return [str(Platform("linux", machine)), *fallbacks]


def native_platforms() -> list[str]:
    return runnable_platforms(platform.machine(), sys.maxsize.bit_length() + 1)


def choose_manifest(index: ManifestOrIndex, platforms: Sequence[str]) -> Descriptor:
    """An entry that names no platform runs anywhere."""
    offered = {str(entry.platform or ""): entry for entry in reversed(index.manifests or ())}
    for name in (*platforms, ""):
        if name in offered:
            return offered[name]
    others = ", ".join(sorted(offered.keys() - {"unknown/unknown"})) or "none"
    raise ImageError(f"the image is not built for {platforms[0]}; its platforms are {printable(others)}")
