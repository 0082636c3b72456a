"""Validates the image flags, and chooses the back end.

The choice is made again for each job, because a runtime may be installed or started after edgecore. A back
end is imported only when it is chosen, so a node that pulls nothing loads neither.
"""

import functools
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edgecore.images.backend import ImageBackend
from edgecore.images.defaults import DEFAULT_BASE_LIMIT, DEFAULT_RELEASE_DAYS
from kubetether.durations import parse_duration
from kubetether.errors import UserError
from kubetether.sizes import parse_size, size_in_bytes
from proto.work.image_names import normalize_registry, parse_reference

NO_RUNTIME = "none"

# k3s and similar distributions come first: a second containerd on such a host is usually Docker's, which
# their kubelet does not use.
USUAL_SOCKETS = (
    Path("/run/k3s/containerd/containerd.sock"),
    Path("/run/k0s/containerd.sock"),
    Path("/var/snap/microk8s/common/run/containerd.sock"),
    Path("/run/crio/crio.sock"),
    Path("/run/cri-dockerd.sock"),
    Path("/run/containerd/containerd.sock"),
)

_MAX_SOCKET_PATH_BYTES = 107


class ImageOptions(NamedTuple):
    data_dir: Path
    cri_endpoint: str | None  # unix://PATH, NO_RUNTIME, or None to search
    plain_http: frozenset[str]
    pull_bytes_per_second: int | None
    max_used_percent: float
    proxy: str | None = None  # --proxy; a runtime has its own setting
    over_link: bool = False
    base_limit_bytes: int = size_in_bytes(DEFAULT_BASE_LIMIT)
    release_after_seconds: float = DEFAULT_RELEASE_DAYS * 86400


def image_options(
    data_dir: Path,
    cri_endpoint: str | None,
    insecure_registry: Iterable[str] | None,
    pull_rate: str | None,
    max_used_percent: float = 80,
    proxy: str | None = None,
    *,
    over_link: bool = False,
    base_limit: str = DEFAULT_BASE_LIMIT,
    release_after: str = f"{DEFAULT_RELEASE_DAYS}d",
) -> ImageOptions:
    """From the flags as they were typed. Raises UserError."""
    if not 0 <= max_used_percent <= 100:
        raise UserError(f"--max-used-percent is {max_used_percent:g}", "give a number from 0 to 100")
    return ImageOptions(
        data_dir,
        parse_endpoint(cri_endpoint) if cri_endpoint else None,
        frozenset(_registry(text) for text in insecure_registry or ()),
        _bytes_per_second(pull_rate) if pull_rate else None,
        max_used_percent,
        proxy,
        over_link,
        parse_size(base_limit, "--image-base-limit"),
        parse_duration(release_after, "--release-images-after").total_seconds(),
    )


def choose_backend(options: ImageOptions, sockets: Iterable[Path] = USUAL_SOCKETS) -> ImageBackend:
    endpoint = runtime_endpoint(options, sockets)
    if endpoint == NO_RUNTIME:
        return _embedded(
            embedded_folder(options), options.plain_http, options.pull_bytes_per_second, options.proxy
        )
    from edgecore.images.cri import CriBackend

    return CriBackend(endpoint)


def embedded_folder(options: ImageOptions) -> Path:
    return options.data_dir / "images"


def runtime_endpoint(options: ImageOptions, sockets: Iterable[Path] = USUAL_SOCKETS) -> str:
    return options.cri_endpoint or find_runtime(options.data_dir, sockets)


def find_runtime(data_dir: Path, sockets: Iterable[Path] = USUAL_SOCKETS) -> str:
    """Remembers a runtime once it is found, so that images do not silently go elsewhere while it is down."""
    link = data_dir / "runtime.link"
    known = link.readlink() if link.is_symlink() else None
    found = next((socket for socket in sockets if _is_socket(socket)), known)
    if found and found != known:
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(found)
    return f"unix://{found}" if found else NO_RUNTIME


@functools.cache
def _embedded(
    folder: Path, plain_http: frozenset[str], bytes_per_second: int | None, proxy: str | None
) -> ImageBackend:
    """One instance serves all jobs, which share its folder and its rate limit."""
    from edgecore.images.embedded import EmbeddedBackend

    return EmbeddedBackend(folder, plain_http=plain_http, bytes_per_second=bytes_per_second, proxy=proxy)


def _is_socket(path: Path) -> bool:
    try:
        return stat.S_ISSOCK(path.stat().st_mode)
    except OSError:
        return False


def parse_endpoint(text: str) -> str:
    if text.lower() == NO_RUNTIME:
        return NO_RUNTIME
    path = text.removeprefix("unix://")
    if not path.startswith("/") or not path.isprintable():
        raise UserError(
            f"--cri-endpoint {text[:200]!r} is not a socket's address",
            "write it like unix:///run/containerd/containerd.sock, or `none` for the embedded store",
        )
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
        raise UserError(
            f"--cri-endpoint is longer than the {_MAX_SOCKET_PATH_BYTES} bytes that a socket's path can have",
            "give a shorter path or a link",
        )
    return f"unix://{path}"


def _registry(text: str) -> str:
    host = text.strip().lower().removeprefix("http://").removesuffix("/")
    try:
        if "/" not in host and parse_reference(f"{host}/a/b").registry == normalize_registry(host):
            return normalize_registry(host)
    except ValueError:
        pass
    # The text before an @ may be a password.
    shown = f"...@{text.rpartition('@')[2]}" if "@" in text else text
    raise UserError(
        f"--insecure-registry {shown[:200]!r} is not a registry",
        "write HOST or HOST:PORT as an image's name begins, such as registry.lan:5000",
    )


def _bytes_per_second(text: str) -> int:
    if rate := size_in_bytes(text.strip().removesuffix("/s")):
        return rate
    raise UserError(
        f"--pull-rate {text[:40]!r} is not a rate above zero",
        "give bytes a second, such as 500K or 2MiB, or leave it out for no limit",
    )
