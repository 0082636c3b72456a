"""The flags of `cloudcore run` for images over the link."""

import os
import re
import ssl
from collections.abc import Iterable
from pathlib import Path

from bus.tls import third_party_context
from cloudcore.settings import ImageSettings
from kubetether.errors import UserError
from kubetether.files import read_bounded
from kubetether.sizes import parse_size
from proto.limits import MIB
from proto.work.image_names import ImageReference, normalize_registry, parse_reference

DEFAULT_PORTS = {"http": 80, "https": 443}

_MIN_CACHE_BYTES = 1_000_000
# Docker's config files and registries' own pages end the address with the version of the API.
_REGISTRY_URL = re.compile(
    r"(?:(https?)://)?(\[[0-9a-f:]+\]|[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?)(?::([0-9]{1,5}))?(?:/v[12])?/?"
)


def parse_image_settings(
    urls: Iterable[str], ca: Path | None, folder: Path | None, size: str, proxy: str | None
) -> ImageSettings:
    registries: dict[str, str] = {}
    for registry, scheme in map(_parse_registry, urls):
        if registries.setdefault(registry, scheme) != scheme:
            raise UserError(f"--image-registry names {registry} with http and with https", "keep one of them")
    if (cache_bytes := parse_size(size, "--cache-size")) < _MIN_CACHE_BYTES:
        raise UserError(f"--cache-size {size!r} is under 1MB", "give it with a unit, such as 10GiB")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kubetether")
    cache_folder = Path(os.path.expanduser(folder or default)).absolute()
    return ImageSettings(registries, cache_folder, cache_bytes, _read_ca(ca) if ca else b"", proxy)


def parse_sandbox_image(text: str) -> ImageReference:
    try:
        return parse_reference(text.strip())
    except ValueError as error:
        raise UserError(
            f"--sandbox-image {text[:200]!r} is not an image: {error}",
            "give one such as registry.k8s.io/pause:3.10",
        ) from None


def _parse_registry(text: str) -> tuple[str, str]:
    """The registry as image names have it, and its scheme."""
    if "@" in text:
        raise UserError("--image-registry holds a login", "put the login in a pull Secret of the job or pod")
    match = _REGISTRY_URL.fullmatch(text.strip().lower())
    if not match or not 0 < int(match[3] or 1) <= 65535:
        raise UserError(
            f"--image-registry {text[:200]!r} is not the address of one registry",
            "give https://HOST or http://HOST:PORT with no repository, and repeat the flag for several",
        )
    scheme, host, port = match[1] or "https", match[2], int(match[3] or 0)
    return normalize_registry(host if port in (0, DEFAULT_PORTS[scheme]) else f"{host}:{port}"), scheme


def _read_ca(path: Path) -> bytes:
    ca = read_bounded(path, "--image-registry-ca", MIB)
    try:
        third_party_context(b"\n" + ca)
    except (ssl.SSLError, ValueError):
        raise UserError(f"--image-registry-ca {path} holds no certificate", "give a PEM file") from None
    return ca
