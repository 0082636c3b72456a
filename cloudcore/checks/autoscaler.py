"""Whether offline devices stop the Cluster Autoscaler.

It does nothing while too many Nodes are unready, and it also counts the Nodes outside its own groups.
"""

import math
from contextlib import suppress
from typing import NamedTuple

from cloudcore.checks.result import Finding, Result
from cloudcore.checks.survey import KUBE_SYSTEM, Survey, command_words, flag_values
from cloudcore.kube.api import Api
from cloudcore.kube.resources import CONFIG_MAPS, DEPLOYMENTS

_PROGRAM = "cluster-autoscaler"
_STATUS_MAP = "cluster-autoscaler-status"  # the only sign of one that runs in a managed control plane
_COUNT_FLAG = "--ok-total-unready-count"
_PERCENT_FLAG = "--max-total-unready-percentage"


class Limits(NamedTuple):
    """The defaults are the autoscaler's."""

    unready_count: float = 3
    unready_percent: float = 45

    def exceeded(self, unready: int, total: int) -> bool:
        return unready > self.unready_count and unready * 100 > self.unready_percent * total


async def check(survey: Survey, result: Result) -> None:
    nodes, edges = await survey.nodes(), await survey.edges()
    if not edges:
        result.summary = "No device has joined."
        return
    seen = await _find_autoscaler(survey.api)
    limits = seen or Limits()
    unready = sum(not node.ready for node in nodes)
    offline = sum(not node.ready for node in edges)
    at_worst = unready - offline + len(edges)
    if not limits.exceeded(at_worst, len(nodes)):
        result.summary = (
            f"With every device offline, {at_worst} of {len(nodes)} Nodes are unready, which it allows."
        )
        return
    rule = f"The Cluster Autoscaler stops above {limits.unready_count:g} unready Nodes and {limits.unready_percent:g}%."
    remedy = f"Set its {_COUNT_FLAG} to {len(edges) + 3} or more, or move the fleet to a cluster of its own."
    if not seen:
        remedy += " None was seen here: if there is none, pass `--skip autoscaler`."
    if offline and limits.exceeded(unready, len(nodes)):
        message = f"{unready} of {len(nodes)} Nodes are unready, and {offline} of those are devices. {rule}"
        result.findings.append(Finding(message, remedy))
    else:
        message = f"With every device offline, {at_worst} of {len(nodes)} Nodes would be unready. {rule}"
        (result.findings if seen else result.notes).append(Finding(message, remedy))


async def _find_autoscaler(api: Api) -> Limits | None:
    async for deployment in api.list_all(DEPLOYMENTS.path()):
        for container in deployment["spec"]["template"]["spec"]["containers"]:
            words = command_words(container)
            image = container.get("image", "").partition("@")[0].rpartition("/")[2].partition(":")[0]
            if _PROGRAM in (image, *(word.rpartition("/")[2] for word in words[:1])):
                usual = Limits()
                return Limits(
                    _number(words, _COUNT_FLAG, usual.unready_count),
                    _number(words, _PERCENT_FLAG, usual.unready_percent),
                )
    return Limits() if await api.find(CONFIG_MAPS.path(KUBE_SYSTEM, _STATUS_MAP)) else None


def _number(words: list[str], flag: str, default: float) -> float:
    with suppress(ValueError, IndexError):
        if math.isfinite(value := float(flag_values(words, flag)[-1])):
            return value
    return default
