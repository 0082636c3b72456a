"""Whether containerd's own pulls reach the image mirror. Only a running edgecore can check that."""

from bus.registry.errors import ImageError
from edgecore.diagnostics.device_checks import CheckWarning
from edgecore.diagnostics.network_checks import CheckSkipped
from edgecore.images.choice import NO_RUNTIME, ImageOptions, runtime_endpoint
from edgecore.images.cri_calls import RuntimeRefusal, call, ignore
from edgecore.images.cri_queries import CRI_IMAGES
from edgecore.images.cri_wire import encode
from edgecore.images.mirror.server import PROBE_ANSWER, PROBE_REPOSITORY


async def check_mirror(options: ImageOptions, address: str, timeout_seconds: float) -> str:
    """Pulls a name whose registry is the mirror's own port, so that nothing leaves the device either way.

    containerd gets an answer only if its hosts.toml has the right port and certificates.
    """
    if (endpoint := runtime_endpoint(options)) == NO_RUNTIME:
        raise CheckSkipped("there is no container runtime")
    name = f"localhost:{address.rpartition(':')[2]}/{PROBE_REPOSITORY}:latest"
    try:
        await call(
            endpoint,
            f"{CRI_IMAGES}/PullImage",
            encode({1: encode({1: name})}),
            ignore,
            timeout_seconds=timeout_seconds,
            explain=lambda message: PROBE_ANSWER if PROBE_ANSWER in message else "",
        )
    except RuntimeRefusal as refusal:
        if str(refusal) == PROBE_ANSWER:
            return f"the kubelet's pulls go through {address} and over the link"
    except ImageError as error:  # the `runtime` check reports it
        raise CheckSkipped(str(error)) from None
    raise CheckWarning(
        f"the runtime does not reach the mirror at {address}, so the kubelet's own pulls do not go over the link",
        "configure containerd as `edgecore kubelet-config --containerd` says",
    )
