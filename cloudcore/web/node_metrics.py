"""The route of the metrics that name nodes.

They are kept apart from /metrics, which needs no credential and has the same size for any fleet.
"""

from collections.abc import Iterator
from functools import lru_cache

from aiohttp import web

from bus.metrics import PAGE_HEADERS
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.kube.node_budget import WaitReason
from cloudcore.kube.resources import NODES
from cloudcore.kube.slices import in_slices
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.dashboard.replies import error_response
from kubetether.logs import printable

_IP_BYTES = "kubetether_node_ip_bytes_total"
_DIRECT = "kubetether_node_direct_image_bytes_total"
_BUDGET = "kubetether_node_budget_bytes"
_USED = "kubetether_node_budget_used_bytes"
_EXHAUSTED = "kubetether_node_budget_exhausted"
_FAMILIES = {
    _IP_BYTES: ("counter", "Estimated IP bytes on a node's link in this UTC month."),
    _DIRECT: ("counter", "Images that a node's jobs pulled from registries in this UTC month."),
    _BUDGET: ("gauge", "A node's budget for one period."),
    _USED: ("gauge", "Estimated IP bytes on a node's link in its budget's period."),
    _EXHAUSTED: ("gauge", "1 while a node's BudgetExhausted condition is true."),
}


@lru_cache(maxsize=1024)
def _labels(cause: str, kind: str) -> str:
    """A kind may have been read from a Lease, so it can be any text."""
    escaped = printable(kind, 400).replace("\\", "\\\\").replace('"', '\\"')
    return f'cause="{cause}",kind="{escaped}"' if kind else f'cause="{cause}"'


def _samples(node: Node, totals: TrafficTotals) -> Iterator[tuple[str, str, int]]:
    """Each one's family, its labels after `node`, and its value."""
    for cause, kind, count in totals.this_month(node.name).parts():
        yield _IP_BYTES, f",{_labels(cause, kind)}", count
    if direct_bytes := totals.direct_bytes(node.name):
        yield _DIRECT, "", direct_bytes
    if (budget := node.budget) and not budget.error:
        yield _BUDGET, f',period="{budget.period}"', budget.limit_bytes
        yield _USED, f',period="{budget.period}"', totals.in_period(node.name, budget.period).total
    if node.budget_reason and node.budget_reason in tuple(WaitReason):
        yield _EXHAUSTED, f',reason="{node.budget_reason}"', 1


async def node_metrics_page(totals: TrafficTotals, nodes: NodeCache) -> bytes:
    """Written by hand and in slices: prometheus-client would block the event loop for a whole fleet's series."""
    lines = {
        name: [f"# HELP {name} {text}\n# TYPE {name} {kind}\n"] for name, (kind, text) in _FAMILIES.items()
    }
    async for name in in_slices(list(totals.nodes)):
        if name in totals.nodes and (node := nodes.edges.get(name)):
            for family, labels, value in _samples(node, totals):
                lines[family].append(f'{family}{{node="{name}"{labels}}} {value}\n')
    return "".join(map("".join, lines.values())).encode()


def node_metrics_route(auth: DelegatedAuth, totals: TrafficTotals, nodes: NodeCache) -> web.RouteDef:
    async def answer(request: web.Request) -> web.Response:
        try:
            await auth.require(request, ResourceAttributes("list", NODES.plural))
        except RequestRefused as refused:
            return error_response(refused)
        return web.Response(body=await node_metrics_page(totals, nodes), headers=PAGE_HEADERS)

    return web.get("/metrics/nodes", answer)
