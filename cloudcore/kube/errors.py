"""ApiError, which every failed call to the API server raises, and the metric that counts the failures.

A 404 alone proves nothing, because a server that has just started gives one for a whole kind. Callers check
`ApiError.gone`, and retry any other 404 as they retry an outage.
"""

import re

from prometheus_client import Counter

from bus.metrics import status_label
from proto.json_struct import Json
from proto.rpc import NAMESPACE_TERMINATING

# Reasons that cloudcore sets itself. Most others come from the server's Status object.
UNTRUSTED_CERTIFICATE = "UntrustedCertificate"
CRD_ABSENT = "CrdAbsent"
BAD_REPLY = "BadReply"

_errors = Counter(
    "kubetether_api_errors_total", "Failed calls to the API server. Status 0 is no answer.", ["status"]
)


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if no usable answer came.

    An informer sets `namespace` if the error is from one of several that `--watch-namespace` has it follow.
    """

    def __init__(self, status: int, reason: str, message: str, namespace: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.namespace = namespace

    @property
    def gone(self) -> bool:
        """Whether the object is known not to exist: the server names it or its namespace, or its CRD is absent."""
        return self.status == 404 and (self.message.endswith('" not found') or self.reason == CRD_ABSENT)

    @property
    def namespace_terminating(self) -> bool:
        """Whether the server refused to create an object because its namespace is being deleted."""
        return self.status == 403 and NAMESPACE_TERMINATING in self.message

    @property
    def right_missing(self) -> bool:
        """Whether authorization refused the request. Admission also answers 403, with another message."""
        return self.status == 403 and bool(re.search(r'User ".*?" cannot \w+ resource "', self.message))

    @property
    def transient(self) -> bool:
        """Whether the server failed to answer, as opposed to rejecting the request."""
        return self.status in (0, 429) or self.status >= 500 or (self.status == 404 and not self.gone)


def counted_error(status: int, reason: str, message: str) -> ApiError:
    _errors.labels(status_label(status)).inc()
    return ApiError(status, reason, message)


def error_from_status(code: int, status: Json) -> ApiError:
    """`status` is the Status object that the server sent."""
    return counted_error(code, str(status.get("reason", "")), str(status.get("message") or f"HTTP {code}"))
