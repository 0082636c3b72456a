"""The runtime's sandbox image, which every pod needs and none names."""

import json
from contextlib import suppress

from edgecore.images.cri_calls import call
from edgecore.images.cri_wire import ProtobufMessage, encode

_TIMEOUT_SECONDS = 30


async def sandbox_images(endpoint: str) -> list[str]:
    """Empty if the runtime's verbose status does not name it. Raises ImageError."""
    method, verbose = "/runtime.v1.RuntimeService/Status", encode({1: 1})
    return await call(endpoint, method, verbose, _from_status, timeout_seconds=_TIMEOUT_SECONDS)


def _from_status(response: ProtobufMessage) -> list[str]:
    with suppress(LookupError, TypeError, ValueError):
        return [str(json.loads(response.text_map(2)["config"])["sandboxImage"])]
    return []
