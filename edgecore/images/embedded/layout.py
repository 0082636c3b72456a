"""The images on disk, as an OCI image layout. Every call here blocks.

    index.json          one entry per name, for this device's platform; replaced atomically
    blobs/ALGORITHM/    complete and verified content only
    incoming/           partial blobs, which a later pull resumes
    claims/             leases: a copy of the manifest of each unfinished pull ("claims" is the stored name)

Blobs are on disk before the index names them, so a power cut leaves only unused files. A lease protects the blobs
of an unfinished pull from collection: while a pull has the lease locked, and for two days after the last attempt.
The index and the leases change under one file lock. It is held only briefly, so `edgecore images` can run beside
the daemon.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from bus.registry.documents import (
    DIGEST_PATTERN,
    OCI_INDEX,
    OCI_MANIFEST,
    Descriptor,
    ManifestOrIndex,
    digest_of,
    read_document,
)
from bus.registry.errors import ImageError
from edgecore.images.backend import StoredImage
from edgecore.images.disk import DISK_FULL
from edgecore.images.embedded.zstd_manifest import zstd_manifest
from edgecore.images.file_lock import locked, try_lock
from edgecore.images.held import HeldBlob, HeldImage
from edgecore.images.image_config import read_config
from edgecore.images.received import ReceivedImage
from kubetether.files import fsync_folder, write_private
from proto.work.image_names import parse_reference

LEASE_SECONDS = 2 * 24 * 3600

_ALGORITHMS = ("sha256", "sha512")
_NAME = "org.opencontainers.image.ref.name"
_CONTAINERD_NAME = "io.containerd.image.name"
# The name's digest in its registry. For a multi-platform image it is that of the index, which is not kept.
_SOURCE_DIGEST = "io.kubetether.source.digest"
# For an image that came over the link: the digests of any indexes and of the manifest, which are kept as blobs.
_SOURCE_DOCUMENTS = "io.kubetether.source.documents"


class OciLayout:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def blob_path(self, digest: str) -> Path:
        return self.folder.joinpath("blobs", *digest.split(":"))

    def incoming_path(self, digest: str) -> Path:
        return self.folder / "incoming" / digest.replace(":", "-")

    def has_blob(self, blob: Descriptor) -> bool:
        return _size_bytes(self.blob_path(blob.digest)) == blob.size

    def has(self, name: str) -> bool:
        return any(_name(entry) == name and self._is_complete(entry) for entry in self._entries())

    def images(self) -> list[StoredImage]:
        return sorted(
            StoredImage(
                _name(entry),
                (entry.annotations or {}).get(_SOURCE_DIGEST, entry.digest),
                sum({blob.digest: blob.size for blob in self._parts(entry)}.values()),
            )
            for entry in self._entries()
            if _name(entry)
        )

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (self.folder / "index.json").exists() and (self.folder / "claims").exists():
            return
        with self._locked():
            for name in ("incoming", "claims", *(f"blobs/{algorithm}" for algorithm in _ALGORITHMS)):
                (self.folder / name).mkdir(parents=True, exist_ok=True)
            fsync_folder(self.folder / "blobs")
            fsync_folder(self.folder.parent)
            write_private(self.folder / "oci-layout", b'{"imageLayoutVersion":"1.0.0"}')
            self._write_entries(self._entries())

    def lease(self, manifest: bytes, until: contextlib.ExitStack) -> None:
        """Protects the manifest's blobs from collection while `until` is open.

        Raises ImageError if they cannot fit.
        """
        self.create()
        path = self._lease_path(digest_of(manifest))
        with self._locked():
            if not path.exists():
                write_private(path, manifest)
            path.touch()
            fcntl.flock(until.enter_context(path.open("rb")), fcntl.LOCK_SH)
            blobs = {blob.digest: blob for blob in read_document(manifest).blobs}.values()
            # If space is short, what abandoned pulls have left is collected too.
            for keep_idle in (True, False):
                self._collect(self._entries(), keep_idle=keep_idle)
                needed_bytes = sum(self._missing_bytes(blob) for blob in blobs)
                free_bytes = shutil.disk_usage(self.folder).free
                if needed_bytes <= free_bytes:
                    return
        raise ImageError(
            f"the disk is too full: the image needs {needed_bytes / 1e6:,.1f} MB more, "
            f"and {self.folder} has {free_bytes / 1e6:,.1f} MB free"
        )

    def add(self, name: str, manifest: bytes, source_digest: str) -> None:
        """Adds an image to the index, once all its leased blobs have arrived."""
        with self._locked():
            self._add(name, manifest, {_SOURCE_DIGEST: source_digest})

    def add_received(self, image: ReceivedImage) -> None:
        """Adds an image whose layers are bases, under a second manifest. The registry's documents are kept too."""
        self.create()
        sources = image.documents[:-1]
        digests = [image.digest, *map(digest_of, sources[1:])]
        config_digest = read_document(sources[-1]).blobs[0].digest
        with self._locked():
            for file in image.files.values():
                _link_or_copy(file.path, self.blob_path(file.digest))
            for digest, body in zip((*digests, config_digest), image.documents, strict=True):
                write_private(self.blob_path(digest), body)
            annotations = {_SOURCE_DIGEST: image.digest, _SOURCE_DOCUMENTS: ",".join(digests)}
            self._add(str(image.reference), zstd_manifest(image), annotations)
            self._collect(self._entries())

    def held_images(self) -> list[HeldImage]:
        """Leaves out an image whose name, manifest or config cannot be read."""
        found = []
        for entry in self._entries():
            with contextlib.suppress(ValueError, FileNotFoundError, ImageError):
                reference = parse_reference(_name(entry))
                _, config, *layers = self._parts(entry)
                if (
                    digest_of(body := self.blob_path(config.digest).read_bytes(), config.digest)
                    != config.digest
                ):
                    continue
                diff_ids = read_config(body)[1]
                pairs = zip(diff_ids, layers, strict=True)
                blobs = {diff_id: self._held_blob(blob) for diff_id, blob in pairs if self.has_blob(blob)}
                manifest = [entry.digest, *_source_documents(entry)][-1]
                digest = (entry.annotations or {}).get(_SOURCE_DIGEST, entry.digest)
                found.append(HeldImage(f"{reference.full_repository}@{manifest}", digest, diff_ids, blobs))
        return found

    def remove(self, name: str) -> None:
        self.create()
        with self._locked():
            entries = self._entries()
            kept = [entry for entry in entries if _name(entry) != name]
            if len(kept) == len(entries):
                raise ImageError(f"{name} is not in the embedded store")
            try:
                self._write_entries(kept)
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                # Removal must work on a full disk, so the blobs go first. After a crash here, `has` sees the
                # gaps.
                self._collect(kept, keep_idle=False)
                self._write_entries(kept)
            self._collect(kept)

    def collect(self, *, keep_idle: bool = True) -> None:
        with self._locked():
            self._collect(self._entries(), keep_idle=keep_idle)

    def _held_blob(self, blob: Descriptor) -> HeldBlob:
        """Without a damaged blob the image counts as absent, so its next job repairs it."""
        path = self.blob_path(blob.digest)
        return HeldBlob(blob.size, lambda: path.open("rb"), lambda: path.unlink(missing_ok=True))

    def _add(self, name: str, manifest: bytes, annotations: dict[str, str]) -> None:
        entry = Descriptor(
            digest_of(manifest),
            len(manifest),
            read_document(manifest).media_type or OCI_MANIFEST,
            annotations={_NAME: name, _CONTAINERD_NAME: name, **annotations},
        )
        write_private(self.blob_path(entry.digest), manifest)
        self._write_entries([*(other for other in self._entries() if _name(other) != name), entry])

    def _collect(self, entries: Sequence[Descriptor], *, keep_idle: bool = True) -> None:
        needed = {blob.digest for entry in entries for blob in self._parts(entry)}
        needed.update(digest for entry in entries for digest in _source_documents(entry))
        finished = {self._lease_path(entry.digest) for entry in entries if self._is_complete(entry)}
        for path in list((self.folder / "claims").iterdir()):
            with path.open("rb") as lease:
                # The absolute difference, since the clock may have been set back.
                fresh = abs(time.time() - os.fstat(lease.fileno()).st_mtime) < LEASE_SECONDS
                document = _document_at(path)
                if document and (not try_lock(lease) or (keep_idle and fresh and path not in finished)):
                    needed.add(digest_of(lease.read()))
                    needed.update(blob.digest for blob in document.blobs)
                else:
                    path.unlink()
        kept = {place(digest) for digest in needed for place in (self.blob_path, self.incoming_path)}
        for path in {*self.folder.glob("blobs/*/*"), *self.folder.glob("incoming/*")} - kept:
            path.unlink(missing_ok=True)

    def _lease_path(self, digest: str) -> Path:
        return self.folder / "claims" / digest.replace(":", "-")

    def _missing_bytes(self, blob: Descriptor) -> int:
        arrived_bytes = _size_bytes(self.incoming_path(blob.digest)) or 0
        return 0 if self.has_blob(blob) else max(0, blob.size - arrived_bytes)

    def _parts(self, entry: Descriptor) -> Iterator[Descriptor]:
        yield entry
        if document := _document_at(self.blob_path(entry.digest), entry.digest):
            yield from document.blobs
            # Another tool may have added an image of many platforms.
            for child in document.manifests or ():
                yield from self._parts(child)

    def _is_complete(self, entry: Descriptor) -> bool:
        document = _document_at(self.blob_path(entry.digest), entry.digest)
        return document is not None and all(self.has_blob(blob) for blob in document.blobs)

    def _entries(self) -> Sequence[Descriptor]:
        path = self.folder / "index.json"
        try:
            return read_document(path.read_bytes()).manifests or ()
        except FileNotFoundError:
            return ()
        except ImageError:
            raise ImageError(f"{path} is damaged; delete it, and pull the images again") from None

    def _write_entries(self, entries: Sequence[Descriptor]) -> None:
        index = ManifestOrIndex(2, OCI_INDEX, manifests=tuple(entries))
        write_private(self.folder / "index.json", msgspec.json.encode(index))

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.folder / "lock")


def _source_documents(entry: Descriptor) -> list[str]:
    digests = (entry.annotations or {}).get(_SOURCE_DOCUMENTS, "").split(",")
    return [digest for digest in digests if re.match(DIGEST_PATTERN, digest)]


def _link_or_copy(source: Path, target: Path) -> None:
    """Replaces `target`, which may be damaged."""
    with contextlib.suppress(FileNotFoundError):
        if target.samefile(source):
            return
    temporary = target.with_name(f".{target.name}.new")
    temporary.unlink(missing_ok=True)
    try:
        os.link(source, temporary)
    except OSError:  # another file system, or one without hard links
        with source.open("rb") as original, temporary.open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
    temporary.replace(target)


def _name(entry: Descriptor) -> str:
    return (entry.annotations or {}).get(_NAME, "")


def _size_bytes(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def _document_at(path: Path, digest: str = "") -> ManifestOrIndex | None:
    """None if it is missing or damaged."""
    try:
        body = path.read_bytes()
        return None if digest and digest_of(body, digest) != digest else read_document(body)
    except (FileNotFoundError, ImageError):
        return None
