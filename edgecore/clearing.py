"""Taking edgecore's files out of a data folder. Each is removed by name, since the folder may be shared."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgecore.identity import (
    IDENTITY_FILE,
    JOIN_LOCK_FILE,
    KEY_FILE,
    changing_identity,
    load_grant,
    lock_data_dir,
    unusable_folder,
)
from edgecore.kubelet.token_files import TokenFiles
from edgecore.store.database import FILE_NAME as STORE_FILE
from edgecore.tasks.shelf import FOLDER as JOURNALS
from edgecore.tasks.shelf import journal_files
from kubetether.errors import UserError
from kubetether.files import sync_folder

_STORES = [
    STORE_FILE + copy + part
    for copy in ("", ".corrupt", ".corrupt.1")
    for part in ("", "-wal", "-shm", "-journal")
]
_HELD = (*_STORES, "kubeconfig", "local-api.pem", "local-api.token", "runtime.link")
_IDENTITY = (KEY_FILE, IDENTITY_FILE, JOIN_LOCK_FILE)
_IMAGE_FILES = ("index.json", "oci-layout", "lock")


class Cleared(NamedTuple):
    anything: bool
    node: str | None = None


def clear_device(data_dir: Path, confirm: Callable[[], None]) -> Cleared:
    """`confirm` is called once it is known that there is something to remove, and may raise."""
    images, tokens = data_dir / "images", TokenFiles(data_dir)
    try:
        # Other tools make folders named images, and OCI layouts too, but none with claims.
        has_images = (images / "claims").is_dir() and (images / "incoming").is_dir()
        files = [*tokens.paths(), *journal_files(data_dir), *_present(data_dir, (*_HELD, *_IDENTITY))]
        if not has_images and not files:
            return Cleared(anything=False)
        with lock_data_dir(data_dir, remedy="stop it, then reset"):
            node = None
            with contextlib.suppress(UserError):
                node = load_grant(data_dir).node
            confirm()
            with changing_identity(data_dir):
                if has_images:
                    _remove_images(images)
                tokens.remove()
                _remove_journals(data_dir)
                # The identity goes last: after a power cut, no other name may inherit this node's Secrets.
                _remove(data_dir, _HELD)
                _remove(data_dir, _IDENTITY)
    except OSError as error:
        raise unusable_folder(data_dir, error) from None
    return Cleared(anything=True, node=node)


def _present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """With the drafts that an interrupted write leaves."""
    paths = [folder / spelling for name in names for spelling in (name, f".{name}.new")]
    return [path for path in paths if path.is_symlink() or path.exists()]


def _remove(folder: Path, names: tuple[str, ...]) -> None:
    for path in _present(folder, names):
        path.unlink()
    sync_folder(folder)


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
