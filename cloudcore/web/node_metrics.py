"""The route of the metrics that name nodes.

They are kept apart from /metrics, which needs no credential and has the same size for any fleet.
"""

from functools import lru_cache

from aiohttp import web

from bus.metrics import PAGE_HEADERS
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.kube.resources import NODES
from cloudcore.kube.slices import in_slices
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.dashboard.replies import error_response
from kubetether.logs import printable

_NAME = "kubetether_node_ip_bytes_total"
_HEAD = f"# HELP {_NAME} Estimated IP bytes on a node's link in this UTC month.\n# TYPE {_NAME} counter\n"


@lru_cache(maxsize=1024)
def _labels(cause: str, kind: str) -> str:
    """A kind may have been read from a Lease, so it can be any text."""
    escaped = printable(kind, 400).replace("\\", "\\\\").replace('"', '\\"')
    return f'cause="{cause}",kind="{escaped}"' if kind else f'cause="{cause}"'


async def node_metrics_page(totals: TrafficTotals) -> bytes:
    """Written by hand and in slices: prometheus-client would block the event loop for a whole fleet's series."""
    lines = [_HEAD]
    async for name in in_slices(list(totals.nodes)):
        if name in totals.nodes:
            lines += (
                f'{_NAME}{{node="{name}",{_labels(cause, kind)}}} {count}\n'
                for cause, kind, count in totals.this_month(name).parts()
            )
    return "".join(lines).encode()


def node_metrics_route(auth: DelegatedAuth, totals: TrafficTotals) -> web.RouteDef:
    async def answer(request: web.Request) -> web.Response:
        try:
            await auth.require(request, ResourceAttributes("list", NODES.plural))
        except RequestRefused as refused:
            return error_response(refused)
        return web.Response(body=await node_metrics_page(totals), headers=PAGE_HEADERS)

    return web.get("/metrics/nodes", answer)
