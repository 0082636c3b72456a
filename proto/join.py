"""The JSON that a device and cloudcore exchange over HTTPS to enrol or renew. Unknown fields are ignored."""

from typing import Annotated

import msgspec

from proto.json_struct import JsonStruct

CA_PATH = "/v1/ca"
JOIN_PATH = "/v1/join"
RENEW_PATH = "/v1/renew"

MAX_REQUEST_BYTES = 16 * 1024
MAX_REPLY_BYTES = 256 * 1024

# An operating system or architecture as Go spells it, or as `uname` does if edgecore knows no better.
PlatformName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9]{1,32}\Z")]

# The values of GOOS and GOARCH. Only these become labels, so that a device cannot make up a value.
GO_SYSTEMS = (
    *("aix", "android", "darwin", "dragonfly", "freebsd", "illumos", "ios", "linux", "netbsd", "openbsd"),
    *("plan9", "solaris", "windows", "zos"),
)
GO_ARCHITECTURES = (
    *("386", "amd64", "arm", "arm64", "loong64", "mips", "mipsle", "mips64", "mips64le", "ppc", "ppc64"),
    *("ppc64le", "riscv64", "s390", "s390x", "sparc", "sparc64"),
)
UNKNOWN_PLATFORM = "unknown"


class JoinRequest(JsonStruct, frozen=True):
    token: str
    node: str
    csr: str  # PEM. Only its public key and its signature are used.
    os: PlatformName
    arch: PlatformName


class JoinReply(JsonStruct, frozen=True):
    certificate: str  # PEM
    bundle: str  # PEM: every CA that the device is to trust
    brokers: list[str]
    topic_prefix: str


class RenewRequest(JsonStruct, frozen=True):
    node: str
    csr: str  # PEM. Its signature is the only authentication.


class RenewReply(JsonStruct, frozen=True):
    certificate: str
    bundle: str


class ErrorReply(JsonStruct, frozen=True):
    """The body of every response other than 200. `code` is for programs, and the rest is for the user."""

    code: str
    cause: str
    remedy: str
