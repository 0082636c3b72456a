"""From pull Secrets to the logins that a job's registries need. A node is sent those, and never the Secret."""

import base64
from collections.abc import Iterator, Set
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from cloudcore.kube.api import Json
from proto.prepull import RegistryLogin
from proto.references import normal_registry

_KEY = ".dockerconfigjson"
_FLAT_FIELDS = {"username", "password", "auth", "identity_token", "registry_token"}


def logins_in(secret: Json, registries: Set[str]) -> Iterator[tuple[str, RegistryLogin]]:
    """Raises ValueError, whose text goes on from "the Secret ..." and holds none of its content."""
    if _KEY not in (secret.get("data") or {}):
        raise ValueError(
            f"has the type {secret.get('type')} and no {_KEY}: use kubernetes.io/dockerconfigjson"
        )
    try:
        config = msgspec.json.decode(base64.b64decode(secret["data"][_KEY] or "").decode("utf-8-sig"))
    except (ValueError, RecursionError):
        raise ValueError(f"has a {_KEY} that is not JSON") from None
    for server, entry in _entries(config, registries).items():
        for registry in sorted(registries):
            if _covers(normal_registry(server), registry) and (login := _login(entry)) != RegistryLogin():
                yield registry, login


def _entries(config: Any, registries: Set[str]) -> dict[str, Any]:
    if isinstance(config, dict) and isinstance(config.get("auths"), dict):
        return dict(config["auths"])
    if not (isinstance(config, dict) and config.keys() & _FLAT_FIELDS):
        raise ValueError(f"has a {_KEY} with neither `auths` nor a login")
    if server := _text(config, "server_address"):
        return {server: config}
    if len(registries) > 1:
        raise ValueError("has no server_address to say which of the job's registries it is for")
    return dict.fromkeys(registries, config)


def _covers(pattern: str, registry: str) -> bool:
    """As for the kubelet, a star stands for part of one label of a host name."""
    wanted, parts = pattern.replace(":", ".:").split("."), registry.replace(":", ".:").split(".")
    if "*" not in pattern:
        return pattern == registry
    return len(wanted) == len(parts) and all(map(fnmatchcase, parts, wanted))


def _login(entry: Any) -> RegistryLogin:
    username, password = _text(entry, "username"), _text(entry, "password")
    if (auth := _text(entry, "auth")) and not (username and password):
        try:
            username, password = base64.b64decode(auth.strip() + "==").decode().split(":", 1)
        except ValueError:
            raise ValueError("has an `auth` that is not user:password in base64") from None
    identity = _text(entry, "identitytoken") or _text(entry, "identity_token")
    return RegistryLogin(
        username, password, identity, _text(entry, "registrytoken") or _text(entry, "registry_token")
    )


def _text(entry: Any, field: str) -> str:
    value = (entry.get(field) or "") if isinstance(entry, dict) else None
    if not isinstance(value, str):
        raise ValueError(f"has a login whose {field} is not text")
    return value
