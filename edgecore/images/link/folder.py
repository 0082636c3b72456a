"""Where the bases are. They are not in images/, whose collection would remove them.

layers/     one file for each base
records/    one file for each image name that was handed over
pulls/      the same for each unfinished pull
payloads/   what has arrived of a layer, and its plan
scratch/    the base that is being written
"""

import contextlib
import shutil
from pathlib import Path

SUBFOLDERS = ("layers", "records", "pulls", "payloads", "scratch")
LOCK_FILE = "lock"


def bases_folder(data_dir: Path) -> Path:
    return data_dir / "image-bases"


def base_paths(data_dir: Path) -> list[Path]:
    paths = (bases_folder(data_dir) / name for name in (*SUBFOLDERS, LOCK_FILE))
    return [path for path in paths if path.is_symlink() or path.exists()]


def remove_bases(data_dir: Path) -> None:
    for path in base_paths(data_dir):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    with contextlib.suppress(OSError):  # it stays if it is a mount point or a link, or holds other files
        bases_folder(data_dir).rmdir()


def file_name(digest: str) -> str:
    return digest.replace(":", "-")


def digest_in(name: str) -> str:
    return name.replace("-", ":")
