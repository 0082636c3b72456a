"""What the daemon returns to `edgecore status` and `edgecore doctor`, and what they print as JSON."""

from enum import StrEnum

import msgspec

from proto.json_struct import JsonStruct

STATUS_PATH = "/edgecore/status"
DOCTOR_PATH = "/edgecore/doctor"

KUBELET_CHECKS = ("kubelet", "kubectl", "kube-proxy", "pod-dns", "pod-api")
CHECKS = (
    *("identity", "dns", "proxy", "tcp", "tls", "login", "acl", "session", "clock", "disk", "runtime"),
    *KUBELET_CHECKS,
)
MAX_PATIENCE_SECONDS = 120


class CheckVerdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class Finding(JsonStruct, frozen=True, omit_defaults=False):
    check: str
    verdict: CheckVerdict
    detail: str
    remedy: str = ""


class DaemonStatus(JsonStruct, frozen=True, omit_defaults=False):
    """What only a running edgecore knows. Ages are on its monotonic clock."""

    node: str
    version: str
    brokers: list[str]
    broker_connected: bool
    session_seconds: int | None
    fault: str  # why there is no session
    last_fault: str
    last_fault_seconds: int | None
    outbox_depth: int
    running_work: list[str]
    kubelet: str
    store_error: str
    withheld: list[str] = msgspec.field(
        default_factory=list
    )  # the first few objects that are known to be damaged
    heartbeat_seconds: int | None = None  # of the open session, or else the one that it asks for
    refused_statuses: list[str] = msgspec.field(default_factory=list)  # the first few, with their causes
    mirror: str = ""  # HOST:PORT
    mirror_pulls: list[str] = msgspec.field(default_factory=list)  # the images that are on their way
