"""Makes a recipe as cloudcore does, and applies it as edgecore does."""

import hashlib
import io
import random
import tarfile

from cloudcore.images.recipes import PlainLayer, write_index, write_recipe
from edgecore.images.link.base_file import BaseFile, write_base
from edgecore.images.link.rebuild import rebuilt_chunks


def noise(size_bytes, seed=0):
    return random.Random(seed).randbytes(size_bytes)


def diff_id(tar):
    return "sha256:" + hashlib.sha256(tar).hexdigest()


def tar_of(files, mtime=0, format=tarfile.PAX_FORMAT):
    """`files` maps each path to its content, or to fields of its header."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.mtime = mtime
            if isinstance(content, bytes):
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
            else:
                for field, value in content.items():
                    setattr(entry, field, value)
                archive.addfile(entry)
    return buffer.getvalue()


def plain_layer(folder, tar):
    name = diff_id(tar)
    layer = PlainLayer(name, folder / f"{name}.tar", folder / f"{name}.index")
    layer.tar.write_bytes(tar)
    write_index(layer.tar, layer.index)
    return layer


def base_file(folder, tar):
    return BaseFile(write_base([tar], folder / f"{diff_id(tar)}.base", diff_id(tar), len(tar)).path)


def checked_recipe(folder, new, *old):
    """The recipe for `new`, which has been seen to rebuild it."""
    path = folder / "recipe"
    write_recipe(plain_layer(folder, new), [plain_layer(folder, tar) for tar in old], path)
    with path.open("rb") as recipe:
        rebuilt = b"".join(rebuilt_chunks(recipe, [base_file(folder, tar) for tar in old], len(new)))
    assert diff_id(rebuilt) == diff_id(new)
    return path.read_bytes()
