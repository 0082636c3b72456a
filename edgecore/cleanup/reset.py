"""Removes edgecore's files from a data folder. Each is removed by name, because the folder may be shared."""

import contextlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgecore.identity.files import (
    IDENTITY_FILE,
    JOIN_LOCK_FILE,
    KEY_FILE,
    load_stored_identity,
    lock_data_dir,
    lock_identity,
    unusable_folder_error,
)
from edgecore.images.link.folder import base_paths, remove_bases
from edgecore.kubelet.token_files import TokenFiles
from edgecore.localapi.certificate import KUBELET_CLIENT_FILE, SERVING_FILE
from edgecore.podapi.certificates import AUTHORITY_FILE
from edgecore.store.database import CORRUPT_SUFFIXES
from edgecore.store.database import FILE_NAME as STORE_FILE
from edgecore.store.transfer_files import TransferFiles
from edgecore.store.versions import FILE_NAME as VERSION_FILE
from edgecore.system.pod_address import remove_pod_address
from edgecore.tasks.journal_retention import FOLDER as JOURNALS
from edgecore.tasks.journal_retention import journal_files
from kubetether.errors import UserError
from kubetether.files import fsync_folder

log = logging.getLogger(__name__)

_PURGE_MARKER = "emptying"  # a stored name
_PARTS = ("", "-wal", "-shm", "-journal")
_STORE = tuple(STORE_FILE + part for part in _PARTS)
_CORRUPT_STORES = tuple(STORE_FILE + copy + part for copy in CORRUPT_SUFFIXES for part in _PARTS)
_DATA_FILES = (
    *_STORE,
    VERSION_FILE,
    "kubeconfig",
    SERVING_FILE,
    KUBELET_CLIENT_FILE,
    AUTHORITY_FILE,
    "local-api.token",
    "runtime.link",
    "pins.json",
)
_IDENTITY = (KEY_FILE, IDENTITY_FILE, JOIN_LOCK_FILE)
_IMAGE_FILES = ("index.json", "oci-layout", "lock")


class ResetResult(NamedTuple):
    anything: bool
    node: str | None = None


def reset_device(data_dir: Path, confirm: Callable[[], None]) -> ResetResult:
    """`confirm` is called once it is known that there is something to remove, and may raise."""
    images, tokens = data_dir / "images", TokenFiles(data_dir)
    try:
        # Other tools make folders named images, and OCI layouts too, but none with both of these folders.
        has_images = (images / "claims").is_dir() and (images / "incoming").is_dir()
        names = (*_DATA_FILES, *_CORRUPT_STORES, *_IDENTITY, _PURGE_MARKER)
        files = [*tokens.paths(), *journal_files(data_dir), *_present(data_dir, names)]
        files += TransferFiles(data_dir).paths() + base_paths(data_dir)
        if not has_images and not files:
            return ResetResult(anything=False)
        with lock_data_dir(data_dir, remedy="stop it, then reset"):
            node = None
            with contextlib.suppress(UserError):
                node = load_stored_identity(data_dir).node
            confirm()
            with lock_identity(data_dir):
                write_purge_marker(data_dir)
                remove_secrets_beside_store(data_dir)
                _remove(data_dir, _DATA_FILES)
                if has_images:
                    _remove_images(images)
                # The identity goes last: after a power cut, no other name may inherit this node's Secrets.
                _remove(data_dir, _IDENTITY)
                remove_purge_marker(data_dir)
            remove_pod_address(data_dir)
    except OSError as error:
        raise unusable_folder_error(data_dir, error) from None
    return ResetResult(anything=True, node=node)


def write_purge_marker(data_dir: Path) -> None:
    """The marker is an empty file, which fits even on a full disk. If it cannot be made, the purge still runs."""
    with contextlib.suppress(OSError):
        (data_dir / _PURGE_MARKER).touch(mode=0o600)
        fsync_folder(data_dir)


def remove_purge_marker(data_dir: Path) -> None:
    fsync_folder(data_dir)  # the removals must be durable before the marker goes
    _remove(data_dir, (_PURGE_MARKER,))


def resume_purge(data_dir: Path) -> None:
    """Finishes a purge or a reset that was interrupted. The store must not be open."""
    try:
        if (data_dir / _PURGE_MARKER).exists():
            remove_secrets_beside_store(data_dir)
            _remove(data_dir, _STORE)
            remove_purge_marker(data_dir)
            log.warning("finished an interrupted removal of this device's data")
    except OSError as error:
        raise unusable_folder_error(data_dir, error) from None


def remove_secrets_beside_store(data_dir: Path) -> None:
    _remove(data_dir, _CORRUPT_STORES)
    TokenFiles(data_dir).remove()
    TransferFiles(data_dir).remove()
    _remove_journals(data_dir)
    remove_bases(data_dir)  # they are the files of private images


def _present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """Includes the temporary files that an interrupted write leaves."""
    paths = [folder / file_name for name in names for file_name in (name, f".{name}.new")]
    return [path for path in paths if path.is_symlink() or path.exists()]


def _remove(folder: Path, names: tuple[str, ...]) -> None:
    for path in _present(folder, names):
        path.unlink(missing_ok=True)  # a temporary file can be in the list twice
    fsync_folder(folder)


def _remove_journals(data_dir: Path) -> None:
    if paths := journal_files(data_dir):
        _remove(data_dir / JOURNALS, tuple(path.name for path in paths))
        with contextlib.suppress(OSError):
            (data_dir / JOURNALS).rmdir()


def _remove_images(images: Path) -> None:
    _remove(images, _IMAGE_FILES)
    for folder in (images / "blobs", images / "incoming", images / "claims"):
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)
    # It stays if it is a mount point or a link, or holds other files.
    with contextlib.suppress(OSError):
        images.rmdir()
