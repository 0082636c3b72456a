"""A worker process, and the steps that `workers.py` may ask of it. Each request and answer is a line of JSON."""

import contextlib
import errno
import hashlib
import json
import os
import queue
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cloudcore.images.recipes import PlainLayer, useful_bases, write_index, write_recipe
from proto.images.exchange import MAX_LAYER_BYTES
from proto.images.layers import tar_chunks
from proto.limits import MIB

_NICENESS = 10
# Past it an allocation fails. The kernel would otherwise end every process in the container.
_MAX_MEMORY_BYTES = 512 * MIB

_LayerPaths = tuple[str, str, str]  # as `PlainLayer`


def check_blob(blob: str, digest: str, algorithm: str) -> tuple[str, int]:
    """Returns its `diff_id` in that algorithm, and the size of its tar."""
    if _file_digest(blob, digest.partition(":")[0]) != digest:
        raise ValueError("it does not match that digest")
    diff_id, tar_bytes = hashlib.new(algorithm), 0
    for chunk in _bounded_tar(blob, MAX_LAYER_BYTES):
        diff_id.update(chunk)
        tar_bytes += len(chunk)
    return f"{algorithm}:{diff_id.hexdigest()}", tar_bytes


def unpack_blob(blob: str, layer: _LayerPaths, tar_bytes: int, max_index_bytes: int) -> None:
    diff_id, tar, index = layer[0], Path(layer[1]), Path(layer[2])
    found = hashlib.new(diff_id.partition(":")[0])
    with tar.open("wb") as file:
        for chunk in _bounded_tar(blob, tar_bytes):
            found.update(chunk)
            file.write(chunk)
    if f"{found.name}:{found.hexdigest()}" != diff_id:
        raise ValueError("the cached blob is damaged")
    with _files_up_to(max_index_bytes):
        write_index(tar, index)


def choose_bases(target: _LayerPaths, candidates: list[_LayerPaths]) -> list[str]:
    return [base.diff_id for base in useful_bases(_plain(target), list(map(_plain, candidates)))]


def make_recipe(target: _LayerPaths, bases: list[_LayerPaths], out: str, max_bytes: int) -> tuple[str, int]:
    """Returns its digest and size. The digest is empty if the recipe would be over `max_bytes`."""
    try:
        with _files_up_to(max_bytes):
            write_recipe(_plain(target), list(map(_plain, bases)), Path(out))
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        for path in Path(out).parent.iterdir():
            path.unlink()
        return "", 0
    return _file_digest(out, "sha256"), os.stat(out).st_size


_STEPS: dict[str, Callable[..., object]] = {
    step.__name__: step for step in (check_blob, unpack_blob, choose_bases, make_recipe)
}


def _plain(layer: _LayerPaths) -> PlainLayer:
    return PlainLayer(layer[0], Path(layer[1]), Path(layer[2]))


def _file_digest(path: str, algorithm: str) -> str:
    with open(path, "rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"


def _bounded_tar(blob: str, max_bytes: int) -> Iterator[bytes]:
    room_bytes = max_bytes
    with open(blob, "rb") as file:
        for chunk in tar_chunks(file):
            if (room_bytes := room_bytes - len(chunk)) < 0:
                raise ValueError(f"it unpacks to over {max_bytes:,} bytes")
            yield chunk


@contextlib.contextmanager
def _files_up_to(size_bytes: int) -> Iterator[None]:
    """A write past it fails with EFBIG, so a step stays within the room that the cache has reserved."""
    before = _lower_limit(resource.RLIMIT_FSIZE, size_bytes)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _lower_limit(which: int, value: int) -> tuple[int, int]:
    soft, hard = resource.getrlimit(which)
    resource.setrlimit(which, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))
    return soft, hard


def _answer(step: str, *arguments: object) -> dict[str, Any]:
    try:
        return {"result": _STEPS[step](*arguments)}
    except ValueError as error:
        return {"invalid": str(error)[:500]}
    except MemoryError:
        return {"failed": "the worker ran out of memory"}
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EFBIG, errno.ENOMEM):
            return {"errno": error.errno}
        return {"failed": f"{type(error).__name__}: {error}"[:500]}


def _main() -> None:
    os.nice(_NICENESS)
    _lower_limit(resource.RLIMIT_DATA, _MAX_MEMORY_BYTES)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # also in the middle of a step, however cloudcore has ended

    threading.Thread(target=read, daemon=True).start()
    while True:
        print(json.dumps(_answer(*json.loads(requests.get()))), flush=True)


if __name__ == "__main__":
    _main()
