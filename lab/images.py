"""Builds container images without a container engine. The same input gives the same digests."""

import gzip
import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import zstandard

NATIVE_PLATFORM = "linux/" + {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm/v7"}.get(
    platform.machine(), platform.machine()
)


class Symlink(NamedTuple):
    target: str


class GzipLayer(NamedTuple):
    """A finished layer, which is used as it is."""

    path: Path


Content = bytes | Path | Symlink
# Files by their path in the image, or just the content of one file.
Layer = Mapping[str, Content] | bytes | Path | GzipLayer


class MediaTypes(NamedTuple):
    listing: str
    manifest: str
    config: str
    layer: str


DOCKER = MediaTypes(
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)
OCI = MediaTypes(
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
)


@dataclass(frozen=True)
class Blob:
    media_type: str
    content: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        return _digest(self.content)

    @property
    def descriptor(self) -> dict[str, Any]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": len(self.content)}


@dataclass(frozen=True)
class Image:
    """`top` is what a tag points at: the index if there is one, else the only manifest."""

    top: Blob
    manifests: dict[str, Blob]  # by platform, as are the configs
    configs: dict[str, Blob]
    layers: list[Blob]


def build_image(
    layers: Sequence[Layer] = (b"hello",),
    *,
    oci: bool = False,
    platforms: Sequence[str] = (),
    entrypoint: Sequence[str] = (),
    command: Sequence[str] = (),
    user: str = "",
    environment: Sequence[str] = ("PATH=/usr/local/bin:/usr/bin:/bin",),
    compression: Literal["gzip", "zstd", "plain"] = "gzip",
) -> Image:
    """With `platforms`, such as `linux/arm/v7`, an index of images that differ only in their config."""
    types = OCI if oci else DOCKER
    built = [_build_layer(layer, number, types, compression) for number, layer in enumerate(layers)]
    packed = [blob for blob, _ in built]
    settings = {"Entrypoint": entrypoint, "Cmd": command, "User": user, "Env": environment}
    body = {
        "config": {key: value for key, value in settings.items() if value},
        "rootfs": {"type": "layers", "diff_ids": [diff_id for _, diff_id in built]},
    }
    configs = {name: _json(types.config, _platform(name) | body) for name in platforms or [NATIVE_PLATFORM]}
    descriptors = [layer.descriptor for layer in packed]
    manifests = {
        name: _document(types.manifest, config=config.descriptor, layers=descriptors)
        for name, config in configs.items()
    }
    if not platforms:
        return Image(manifests[NATIVE_PLATFORM], manifests, configs, packed)
    entries = [blob.descriptor | {"platform": _platform(name)} for name, blob in manifests.items()]
    return Image(_document(types.listing, manifests=entries), manifests, configs, packed)


def _build_layer(layer: Layer, number: int, types: MediaTypes, compression: str) -> tuple[Blob, str]:
    """The blob and its `diff_id`."""
    if isinstance(layer, GzipLayer):
        blob = Blob(types.layer, layer.path.read_bytes())
        return blob, _digest(gzip.decompress(blob.content))
    archive = _archive(layer if isinstance(layer, Mapping) else {f"layer-{number}": layer})
    return _layer_blob(archive, types, compression), _digest(archive)


def _layer_blob(archive: bytes, types: MediaTypes, compression: str) -> Blob:
    if compression == "gzip":
        # Stored, not compressed: that is quick, and a layer is then as large as its content.
        return Blob(types.layer, gzip.compress(archive, compresslevel=0, mtime=0))
    plain = OCI.layer.removesuffix("+gzip")
    return (
        Blob(f"{plain}+zstd", zstandard.compress(archive)) if compression == "zstd" else Blob(plain, archive)
    )


def _archive(files: Mapping[str, Content]) -> bytes:
    """A file given as a Path keeps its mode. One given as bytes is executable if it starts with `#!`."""
    paths = {name.lstrip("/"): content for name, content in files.items()}
    folders = {str(parent) for name in paths for parent in PurePosixPath(name).parents} - {"."}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in sorted(folders):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for name, content in paths.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, Symlink):
                entry.type, entry.linkname = tarfile.SYMTYPE, content.target
                archive.addfile(entry)
            elif isinstance(content, Path):
                entry.size, entry.mode = content.stat().st_size, content.stat().st_mode & 0o777
                with content.open("rb") as file:
                    archive.addfile(entry, file)
            else:
                entry.size, entry.mode = len(content), 0o755 if content.startswith(b"#!") else 0o644
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _platform(name: str) -> dict[str, Any]:
    return dict(zip(("os", "architecture", "variant"), name.split("/"), strict=False))


def _document(media_type: str, **fields: object) -> Blob:
    return _json(media_type, {"schemaVersion": 2, "mediaType": media_type, **fields})


def _json(media_type: str, body: Mapping[str, object]) -> Blob:
    return Blob(media_type, json.dumps(body).encode())


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
