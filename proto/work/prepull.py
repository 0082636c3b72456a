"""Image pre-pull: the state transitions, the work item that a node is sent, and the node's report."""

from enum import StrEnum
from typing import Annotated

import msgspec

from proto.json_struct import JsonStruct
from proto.limits import KIB
from proto.work.image_names import ImageReference
from proto.work.items import WORK_API_VERSION

PULL_KIND = f"{WORK_API_VERSION}/PrePull"
KEEP_KIND = f"{WORK_API_VERSION}/KeepImages"

MAX_REASON_LENGTH = 500
_MAX_REPORT_BYTES = 512 * KIB  # 100 images, each with a reason
_MAX_STEPS = 16  # a node reports two

_Bytes = Annotated[int, msgspec.Meta(ge=0, lt=2**46)]


class PullState(StrEnum):
    INIT = "Init"
    CHECKING = "Checking"
    PULLING = "Pulling"
    SUCCESSFUL = "Successful"
    FAILED = "Failed"


class PullEvent(StrEnum):
    INIT = "Init"
    CHECK = "Check"
    PULL = "Pull"
    TIME_OUT = "TimeOut"


class PullAction(StrEnum):
    SUCCESS = "Success"
    FAILURE = "Failure"


TRANSITIONS: dict[tuple[str, str, str], PullState] = {
    (PullState.INIT, PullEvent.INIT, PullAction.SUCCESS): PullState.CHECKING,
    (PullState.INIT, PullEvent.INIT, PullAction.FAILURE): PullState.FAILED,
    (PullState.INIT, PullEvent.TIME_OUT, PullAction.FAILURE): PullState.FAILED,
    (PullState.CHECKING, PullEvent.CHECK, PullAction.SUCCESS): PullState.PULLING,
    (PullState.CHECKING, PullEvent.CHECK, PullAction.FAILURE): PullState.FAILED,
    (PullState.CHECKING, PullEvent.TIME_OUT, PullAction.FAILURE): PullState.FAILED,
    (PullState.PULLING, PullEvent.PULL, PullAction.SUCCESS): PullState.SUCCESSFUL,
    (PullState.PULLING, PullEvent.PULL, PullAction.FAILURE): PullState.FAILED,
    (PullState.PULLING, PullEvent.TIME_OUT, PullAction.FAILURE): PullState.FAILED,
}


def advance(state: str, event: str, action: str) -> PullState | None:
    """The next state of a job or a node, or None if the transition is not allowed."""
    return TRANSITIONS.get((state or PullState.INIT, event, action))


class RegistryLogin(JsonStruct, frozen=True):
    """`scope` is its key in the pull Secret, as HOST[:PORT][/PATH]. The host may be a glob."""

    username: str = ""
    password: str = ""
    identity_token: str = ""
    registry_token: str = ""
    scope: str = ""

    def __repr__(self) -> str:
        return "RegistryLogin(...)"


class PullWork(JsonStruct, frozen=True):
    """The spec of a PULL_KIND item. `logins` are by registry, and each is tried in turn.

    Without `pin`, the kubelet may collect the images. Release 0.1.0 ignores the field, and always pins.
    """

    job: str
    images: tuple[str, ...]
    checks: tuple[str, ...] = ()
    retries: int = 0
    logins: dict[str, tuple[RegistryLogin, ...]] = msgspec.field(default_factory=dict)
    pin: bool = True

    def logins_for(self, image: ImageReference) -> list[RegistryLogin | None]:
        """In the order to try them, where None is no login.

        A kubelet tries those whose path is a prefix of the image's, by scope in reverse order, so that the most
        specific is first. With none it pulls anonymously. The registry's other logins are a last resort.
        """
        matching: list[RegistryLogin] = []
        others: list[RegistryLogin] = []
        for login in sorted(self.logins.get(image.registry, ()), key=lambda login: login.scope, reverse=True):
            matches = image.repository.startswith(login.scope.partition("/")[2])
            (matching if matches else others).append(msgspec.structs.replace(login, scope=""))
        anonymous = RegistryLogin()
        ordered = dict.fromkeys([*(matching or [anonymous]), *others])
        return [None if login == anonymous else login for login in ordered]


class KeepWork(JsonStruct, frozen=True):
    """The spec of a KEEP_KIND item: the node reports when one of these images is missing."""

    images: tuple[str, ...]


class PullStep(JsonStruct, frozen=True):
    event: str
    action: str
    reason: str = ""


class ImageResult(JsonStruct, frozen=True):
    """`reason` is the cause of a failure, or says which back end has the image.

    `moved_bytes` came over the link, and `saved_bytes` is how much more the registry's blobs would have been.
    `direct_bytes` is the size of an image that the node pulled from its registry.
    """

    pulled: bool
    reason: str = ""
    moved_bytes: _Bytes = 0
    saved_bytes: _Bytes = 0
    direct_bytes: _Bytes = 0


class PullReport(JsonStruct, frozen=True):
    """The whole progress so far. `images` has a result for each finished image, in the work item's order."""

    steps: tuple[PullStep, ...] = ()
    images: tuple[ImageResult, ...] = ()


class KeepReport(JsonStruct, frozen=True):
    missing: tuple[str, ...] = ()


class _LooseReport(JsonStruct, frozen=True):
    steps: Annotated[tuple[PullStep, ...], msgspec.Meta(max_length=_MAX_STEPS)] = ()
    images: msgspec.Raw = msgspec.Raw(b"[]")


def read_pull_report(body: bytes) -> PullReport:
    """Image results that cannot be read are left out, since the steps still count. Raises ValueError."""
    if len(body) > _MAX_REPORT_BYTES:
        raise ValueError(f"the report is larger than {_MAX_REPORT_BYTES // KIB} KiB")
    try:
        loose = msgspec.json.decode(body, type=_LooseReport)
    except RecursionError:
        raise ValueError("the report is nested too deeply") from None
    try:
        return PullReport(loose.steps, msgspec.json.decode(loose.images, type=tuple[ImageResult, ...]))
    except (ValueError, RecursionError):
        return PullReport(loose.steps)
