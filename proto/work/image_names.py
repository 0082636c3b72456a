"""Image names, normalised as Docker does."""

import re
from typing import NamedTuple

DOCKER_HUB = "docker.io"
HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")

_HOST_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_REGISTRY = re.compile(rf"(?:{_HOST_LABEL}(?:\.{_HOST_LABEL})*|\[[0-9a-fA-F:]+\])(?::[0-9]{{1,5}})?")
_PATH_PART = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_MAX_NAME_LENGTH = 255


class ImageReference(NamedTuple):
    """Exactly one of `tag` and `digest` is set: with both given, the digest decides."""

    registry: str
    repository: str
    tag: str
    digest: str

    @property
    def always_pull(self) -> bool:
        """Whether the image is pulled again even if it is present, as Kubernetes does for `latest`."""
        return self.tag == "latest"

    @property
    def full_repository(self) -> str:
        return f"{self.registry}/{self.repository}"

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.full_repository}{version}"


def normalize_registry(text: str) -> str:
    """The registry that a host, or a URL as in a Docker config file, stands for."""
    host = text.strip().lower().split("://")[-1].split("/")[0]
    return DOCKER_HUB if host in HUB_ALIASES else host


def parse_reference(text: str) -> ImageReference:
    """Raises ValueError, which names the part that is wrong."""
    name, at, digest = text.partition("@")
    if at and not _DIGEST.fullmatch(digest):
        raise ValueError("its digest is not sha256: and 64 hex digits")
    tag = "latest"
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
        if not _TAG.fullmatch(tag):
            raise ValueError("its tag is not up to 128 letters, digits, dots, dashes and underscores")
    if len(name) > _MAX_NAME_LENGTH:
        raise ValueError(f"its name is longer than {_MAX_NAME_LENGTH} characters")
    first, slash, rest = name.partition("/")
    registry = DOCKER_HUB
    if slash and ("." in first or ":" in first or first == "localhost" or first != first.lower()):
        if not _REGISTRY.fullmatch(first):
            raise ValueError("its registry is not HOST or HOST:PORT")
        registry, name = normalize_registry(first), rest
    if not all(_PATH_PART.fullmatch(part) for part in name.split("/")):
        raise ValueError("its repository is not lower-case letters and digits, with separators between them")
    if registry == DOCKER_HUB and "/" not in name:
        name = f"library/{name}"
    return ImageReference(registry, name, "" if digest else tag, digest)
