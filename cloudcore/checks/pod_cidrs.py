"""Whether the devices use up the range from which each Node gets its pod CIDR.

Kubernetes has no object for that range. It is a flag of the controller manager, which a managed cluster hides, and
kube-proxy and kubeadm keep copies of it.
"""

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from ipaddress import ip_network

from cloudcore.checks.nodes import NodeFacts
from cloudcore.checks.result import Finding, Result, some_of
from cloudcore.checks.survey import KUBE_SYSTEM, Network, Survey, command_words, flag_values
from cloudcore.kube.api import Api
from cloudcore.kube.resources import CONFIG_MAPS, EVENTS, PODS
from cloudcore.summaries.wait_status import plural

_MAX_USED_PERCENT = 80
_COMPONENTS = ("kube-controller-manager", "kube-proxy")
_CONFIG_MAPS = ("kubeadm-config", "kube-proxy", "kube-proxy-config")
_SETTING = re.compile(r"^ *(?:podSubnet|clusterCIDR): *[\"']?([0-9a-fA-F.:/, ]+)", re.MULTILINE)
_REMEDY = (
    "Widen the controller manager's --cluster-cidr, delete the Nodes of retired devices, "
    "or move the fleet to a cluster of its own."
)


class RangeNotInUse(ValueError):
    """The range that the user gave holds no Node's pod CIDR."""


async def check(survey: Survey, result: Result) -> None:
    nodes = await survey.nodes()
    blocks = [block for node in nodes for block in _networks(node.pod_cidrs)]
    if not blocks:
        result.summary = "No Node has a pod CIDR, so devices take none."
        return
    waiting = [node for node in nodes if not node.pod_cidrs]
    ranges = _in_use(survey.pod_ranges, blocks)
    if survey.pod_ranges and not ranges:
        raise RangeNotInUse(f"no Node's pod CIDR is within it, so give the range that holds {blocks[0]}")
    if not ranges:
        async for found in _configured_ranges(survey.api):
            if ranges := _in_use(found, blocks):
                break
    if ranges:
        _count_blocks(ranges, blocks, nodes, waiting, result)
        return
    result.skip("The cluster does not show the range of its pod CIDRs. Give it with --cluster-cidr.")
    if waiting and (refused := await _refused_nodes(survey.api, nodes, waiting)):
        message = f"{plural(len(refused), 'Node')} ({some_of(refused)}) got no pod CIDR, so the range may be used up."
        result.findings.append(Finding(message, _REMEDY, refused))
    elif names := [node.name for node in waiting]:
        message = f"Other Nodes have a pod CIDR, but there is none on {some_of(names)}."
        result.notes.append(
            Finding(message, "Give --cluster-cidr, to see whether the range is used up.", names)
        )


def _count_blocks(
    ranges: list[Network],
    blocks: list[Network],
    nodes: list[NodeFacts],
    waiting: list[NodeFacts],
    result: Result,
) -> None:
    summaries = []
    for whole in ranges:
        inside = _within(whole, blocks)
        ((size, _),) = Counter(block.num_addresses for block in inside).most_common(1)
        total = whole.num_addresses // size
        free = max(whole.num_addresses - sum(block.num_addresses for block in inside), 0) // size
        by_edges = sum(bool(_within(whole, _networks(node.pod_cidrs))) for node in nodes if node.is_edge)
        summary = f"{whole} has {free} of {total} pod CIDRs left, and devices hold {by_edges}."
        if (total - free) * 100 <= total * _MAX_USED_PERCENT:
            summaries.append(summary)
            continue
        names = [] if free else [node.name for node in waiting]
        harm = "Each device takes one, and a worker that gets none has no pod network."
        unserved = f" There is none for {some_of(names)}." if names else ""
        result.findings.append(Finding(f"{summary} {harm}{unserved}", _REMEDY, names))
    result.summary = " ".join(summaries)


async def _refused_nodes(api: Api, nodes: list[NodeFacts], waiting: list[NodeFacts]) -> list[str]:
    """A cloud's allocator may serve only its own machines, so a device without a pod CIDR proves nothing alone."""
    if any(node.is_edge and node.pod_cidrs for node in nodes):
        return [node.name for node in waiting]
    events = api.list_all(EVENTS.path("default"), fieldSelector="reason=CIDRNotAvailable")
    reported = {event["involvedObject"].get("name") async for event in events}
    return [node.name for node in waiting if node.name in reported]


async def _configured_ranges(api: Api) -> AsyncIterator[list[Network]]:
    """What each place says, the most direct first."""
    for component in _COMPONENTS:
        # kube-proxy has a pod on every Node, and one is enough.
        page = await api.get(PODS.path(KUBE_SYSTEM), labelSelector=f"component={component}", limit=1)
        for pod in page.get("items") or ():
            for container in pod["spec"]["containers"]:
                yield _networks(flag_values(command_words(container), "--cluster-cidr"))
    for name in _CONFIG_MAPS:
        config = await api.find(CONFIG_MAPS.path(KUBE_SYSTEM, name)) or {}
        for text in (config.get("data") or {}).values():
            yield _networks(_SETTING.findall(text))


def _networks(texts: Iterable[str]) -> list[Network]:
    """A dual-stack setting has two, with a comma between them."""
    networks = []
    for part in ",".join(texts).split(","):
        with suppress(ValueError):
            networks.append(ip_network(part.strip(), strict=False))
    return networks


def _in_use(ranges: Iterable[Network], blocks: list[Network]) -> list[Network]:
    return [whole for whole in dict.fromkeys(ranges) if _within(whole, blocks)]


def _within(whole: Network, blocks: list[Network]) -> list[Network]:
    return [
        block for block in blocks if block.network_address in whole and block.prefixlen >= whole.prefixlen
    ]
