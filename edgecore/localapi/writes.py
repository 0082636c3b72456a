"""The allowlist of writes. A request that no handler is listed for is refused."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple


class Write(NamedTuple):
    namespace: str
    name: str  # empty for a collection
    body: Any  # decoded JSON, or None
    content_type: str


# Gives the HTTP status and the JSON document, or raises Refusal.
Handler = Callable[[Write], Awaitable[tuple[int, Any]]]

# By method and resource, as in ("PATCH", "v1/pods/status") or ("POST", "coordination.k8s.io/v1/leases").
Handlers = Mapping[tuple[str, str], Handler]
