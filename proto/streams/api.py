"""The service that carries a pod's request to the real API server.

The open message has a line with the request, and then the body if that fits. A larger body is the device's data.
The first line of the cloud's data is the response's head, and the rest is the body as a raw DEFLATE stream. After
a 101 that is the connection's bytes, and the device's data is the other direction.
"""

import base64
import re
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from proto.limits import KIB, MIB

API_SERVICE = "api"
MAX_BODY_BYTES = 3 * MIB  # the API server's own limit
MAX_HEAD_BYTES = 64 * KIB
IDLE_SECONDS = 2 * 3600  # the API server ends a watch within an hour
DEFLATE_WINDOW_BITS = -14

_UPGRADE = r"upgrade|x-stream-protocol-version|sec-websocket-(key|accept|protocol|version)"
# No other header crosses the link. In particular none that an authenticating proxy would set.
_REQUEST_HEADER = re.compile(
    rf"accept|content-type|user-agent|if-none-match|impersonate-[!-9;-~]+|{_UPGRADE}"
)
_RESPONSE_HEADER = re.compile(rf"content-type|warning|retry-after|etag|location|{_UPGRADE}")
# The API server logs in with such a WebSocket protocol if the token in the Authorization header fails.
_TOKEN_PROTOCOL = "bearer.authorization.k8s.io."

Headers = list[tuple[str, str]]  # with lower-case names


class ApiRequest(msgspec.Struct, frozen=True, array_like=True):
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
    target: Annotated[str, Meta(pattern=r"^/[!\"$-~]*\Z")]
    token: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+\Z")]
    headers: Annotated[list[tuple[str, Annotated[str, Meta(pattern=r"^[ -~]*\Z")]]], Meta(max_length=64)] = []
    body_follows: bool = False


class ApiResponse(msgspec.Struct, frozen=True, array_like=True):
    """`refusal` is set if cloudcore answers in the API server's place. No body follows then.

    With `over_budget`, cloudcore would refuse every request of the node for as long as it keeps this stream open.
    """

    status: int
    headers: Headers = []
    refusal: str = ""
    over_budget: bool = False


def request_headers(headers: Iterable[tuple[str, str]]) -> Headers:
    return [
        (name.lower(), value)
        for name, value in headers
        if _REQUEST_HEADER.fullmatch(name.lower()) and _TOKEN_PROTOCOL not in value
    ]


def response_headers(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.lower(), value) for name, value in headers if _RESPONSE_HEADER.fullmatch(name.lower())]


class TokenPod(NamedTuple):
    namespace: str
    name: str
    uid: str


class _Reference(msgspec.Struct):
    name: str
    uid: str


class _Binding(msgspec.Struct):
    namespace: str
    pod: _Reference
    serviceaccount: _Reference | None = None


class _Claims(msgspec.Struct):
    binding: _Binding = msgspec.field(name="kubernetes.io")


def pod_of_token(token: str) -> TokenPod | None:
    """The pod that a service account token says it is bound to. Its signature is not checked."""
    binding = _binding_of(token)
    return TokenPod(binding.namespace, binding.pod.name, binding.pod.uid) if binding else None


def account_uid_of_token(token: str) -> str:
    """Empty if the token names no ServiceAccount."""
    binding = _binding_of(token)
    return binding.serviceaccount.uid if binding and binding.serviceaccount else ""


def _binding_of(token: str) -> _Binding | None:
    try:
        _, payload, _ = token.split(".")
        return msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims).binding
    except (ValueError, RecursionError):
        return None
