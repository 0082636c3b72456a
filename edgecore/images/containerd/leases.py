"""A lease keeps containerd's garbage collector from what an import has written, until an image refers to it.

It has no expiry, which would depend on the device's clock. The lease of a killed edgecore is known by its name.
"""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from grpclib.const import Status

from bus.registry.errors import ImageError
from edgecore.images.containerd.calls import LONG_TIMEOUT_SECONDS, ContainerdApi
from edgecore.images.cri_wire import encode

log = logging.getLogger(__name__)

LEASE_PREFIX = "kubetether-import-"
_in_use: set[str] = set()


@asynccontextmanager
async def leased(endpoint: str) -> AsyncIterator[ContainerdApi]:
    """At the end, containerd collects all that was written and that no image refers to."""
    lease = LEASE_PREFIX + secrets.token_hex(8)
    _in_use.add(lease)
    try:
        await ContainerdApi(endpoint).call("Leases/Create", encode({1: lease}))
        yield ContainerdApi(endpoint, lease)
    finally:
        _in_use.discard(lease)
        try:
            await remove_unused_leases(endpoint)
        except ImageError as error:
            log.debug("containerd keeps the files of an import until the next one: %s", error)


async def remove_unused_leases(endpoint: str) -> None:
    """Removes ours that no import of this process holds. Raises ImageError."""
    api = ContainerdApi(endpoint)
    for lease in (await api.call("Leases/List", b"")).messages(1):
        if (name := lease.text(1)).startswith(LEASE_PREFIX) and name not in _in_use:
            collect_now = encode({1: name, 2: True})
            await api.call_unless(Status.NOT_FOUND, "Leases/Delete", collect_now, LONG_TIMEOUT_SECONDS)
