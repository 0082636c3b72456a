"""What a session may use beyond release 0.1.0. The edge offers in its Hello, and the cloud grants in its Welcome."""

from enum import IntFlag
from typing import NamedTuple

from proto.errors import ProtocolError
from proto.limits import HEARTBEAT_SECONDS, MAX_HEARTBEAT_SECONDS
from proto.messages import Hello, Welcome


class Capability(IntFlag):
    TRANSFERS = 1  # several batches in flight, and large objects in parts
    STREAMS = 2
    SLOW_HEARTBEAT = 4
    CLOCK = 8  # in frames, for `proto.transport.window`
    STATUS_EDITS = 16  # and the cloud itself waits for a kubelet's first report
    DEVICE_STATUS = 32
    VOLUME_REFRESH = 64  # a stored ConfigMap or Secret is in the mounted files within seconds
    IMAGES_OVER_LINK = 128  # offered only with --images-over-link
    NEEDED_IMAGES = 256  # a node that asks is sent the list of the images that are needed on it


NO_CAPABILITIES = Capability(0)
ALL_CAPABILITIES = ~NO_CAPABILITIES

# Those that a user can ask for: in a user's words, and the first version that has it.
_DESCRIPTIONS = {
    Capability.STREAMS: ("streams", "0.2.0"),
    Capability.SLOW_HEARTBEAT: ("a slow heartbeat", "0.2.0"),
    Capability.DEVICE_STATUS: ("deviceStatus", "0.2.0"),
    Capability.STATUS_EDITS: ("a device's own conditions", "0.2.0"),
    Capability.IMAGES_OVER_LINK: ("images over the link", "0.2.0"),
}


class Terms(NamedTuple):
    """What one end offers, or what both have agreed on. The defaults are those of release 0.1.0."""

    capabilities: Capability = NO_CAPABILITIES
    heartbeat_seconds: int = HEARTBEAT_SECONDS

    def has(self, capability: Capability) -> bool:
        return bool(int(self.capabilities) & int(capability))  # several times faster than IntFlag's own


CURRENT_TERMS = Terms(ALL_CAPABILITIES)


def grant(hello: Hello, own: Capability = ALL_CAPABILITIES) -> Terms:
    """The cloud's answer to an offer. Bits that only a later release knows are dropped."""
    shared = Capability(hello.capabilities & int(own))
    if Capability.SLOW_HEARTBEAT not in shared:
        return Terms(shared)
    return Terms(shared, min(max(hello.heartbeat_seconds, HEARTBEAT_SECONDS), MAX_HEARTBEAT_SECONDS))


def read_grant(welcome: Welcome, offer: Terms) -> Terms:
    """Raises ProtocolError if the cloud grants what was not offered."""
    seconds = welcome.heartbeat_seconds or HEARTBEAT_SECONDS
    if (
        welcome.capabilities & ~int(offer.capabilities)
        or not HEARTBEAT_SECONDS <= seconds <= offer.heartbeat_seconds
    ):
        raise ProtocolError("cloudcore granted what this edgecore did not offer")
    return Terms(Capability(welcome.capabilities), seconds)


def why_missing(capability: Capability, program: str) -> str:
    """`program` is the peer that lacks it: edgecore or cloudcore."""
    name, version = _DESCRIPTIONS[capability]
    return f"{program} is too old for {name}: upgrade it to {version} or later"
