"""Pins in containerd. The numbers are those of the fields in its `services.images.v1`. All raise ImageError.

CRI can report that an image is pinned, but has no call to pin one. containerd takes a label through its own API.
A second label marks a pin as ours. One without it is the runtime's, an administrator's, or from release 0.1.0.
"""

from enum import Enum, auto

from grpclib.const import Status

from edgecore.images.containerd.calls import ContainerdApi
from edgecore.images.cri_queries import runtime_version
from edgecore.images.cri_wire import ProtobufMessage, encode, map_entries

_PIN_LABEL, _PINNED = "io.cri-containerd.pinned", "pinned"
_OWNER_LABEL = "kubetether.io/pinned"


class Pin(Enum):
    NONE = auto()
    OURS = auto()
    FOREIGN = auto()


async def read_pins(endpoint: str) -> dict[str, Pin] | None:
    """By the name of every image. None if the runtime is not containerd, and so has no pins to set."""
    if (await runtime_version(endpoint))[0] != "containerd":
        return None
    listed = await ContainerdApi(endpoint).call("Images/List", b"")
    return {image.text(1): _pin_of(image) for image in listed.messages(1)}


async def add_pin(endpoint: str, name: str) -> None:
    await _set_labels(endpoint, name, {_PIN_LABEL: _PINNED, _OWNER_LABEL: "true"})


async def remove_pin(endpoint: str, name: str) -> None:
    await _set_labels(endpoint, name, {})


def _pin_of(image: ProtobufMessage) -> Pin:
    labels = image.text_map(2)
    if labels.get(_PIN_LABEL) != _PINNED:
        return Pin.NONE
    return Pin.OURS if _OWNER_LABEL in labels else Pin.FOREIGN


async def _set_labels(endpoint: str, name: str, labels: dict[str, str]) -> None:
    """Changes only our two labels, and both at once."""
    mask = encode({1: [f"labels.{_PIN_LABEL}", f"labels.{_OWNER_LABEL}"]})
    request = encode({1: encode({1: name, 2: map_entries(labels)}), 2: mask})
    await ContainerdApi(endpoint).call_unless(Status.NOT_FOUND, "Images/Update", request)
