"""Asks a container runtime for its cgroup driver. With another one in the kubelet, no pod starts.

The numbers are those of the fields in Kubernetes' `runtime.v1`.
"""

import json
from contextlib import suppress

from bus.registry.errors import ImageError
from edgecore.images.cri_calls import call
from edgecore.images.cri_wire import ProtobufMessage

_RUNTIME = "/runtime.v1.RuntimeService"
_VERBOSE = b"\x08\x01"
_SYSTEMD = 0
_TIMEOUT_SECONDS = 5


async def cgroup_driver(endpoint: str) -> str:
    """Returns "systemd" or "cgroupfs". Raises ImageError."""
    with suppress(ImageError):  # containerd has this call from 2.0 on
        method = f"{_RUNTIME}/RuntimeConfig"
        if driver := await call(endpoint, method, b"", from_runtime_config, timeout_seconds=_TIMEOUT_SECONDS):
            return driver
    if driver := await call(
        endpoint, f"{_RUNTIME}/Status", _VERBOSE, _from_status, timeout_seconds=_TIMEOUT_SECONDS
    ):
        return driver
    raise ImageError(f"the container runtime at {endpoint} does not tell its cgroup driver")


def from_runtime_config(response: ProtobufMessage) -> str | None:
    if not response.messages(1):
        return None
    return "systemd" if response.message(1).integer(1) == _SYSTEMD else "cgroupfs"


def _from_status(response: ProtobufMessage) -> str | None:
    """containerd's verbose status has its configuration."""
    info = {entry.text(1): entry.text(2) for entry in response.messages(2)}
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        config = json.loads(info["config"])
        runtime = config["containerd"]["runtimes"][config["containerd"]["defaultRuntimeName"]]
        # containerd reads these options' names in any case.
        options = {name.lower(): value for name, value in (runtime.get("options") or {}).items()}
        return "systemd" if options.get("systemdcgroup") or config.get("systemdCgroup") else "cgroupfs"
    return None
