"""`cloudcore describe`."""

import asyncio
import re
import time
from typing import Annotated

import typer

from cloudcore.cli.options import Kubeconfig
from kubetether.errors import UserError
from kubetether.output import Output, OutputFlag


def describe(
    node: Annotated[str, typer.Argument(metavar="NODE", help="An edge node.")],
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show a node's revisions, pending objects, last error, clock skew, certificate, running work and traffic.

    Example:
      cloudcore describe store-417
    """
    from cloudcore.cli.views.rollouts import readable_rollouts
    from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, vitals_by_uid
    from cloudcore.kube.api import connect
    from cloudcore.kube.resources import LEASES, NODES
    from cloudcore.summaries.node_list import is_edge, row_json
    from cloudcore.summaries.node_row import NodeRow, node_row
    from cloudcore.summaries.node_text import description
    from cloudcore.summaries.rollout import NodeRevision

    name = node.removeprefix("node/").removeprefix("nodes/")
    remedy = "`cloudcore status` lists the edge nodes"
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name):
        raise UserError(f"{name[:80]!r} is not the name of a node", remedy)

    async def read() -> tuple[NodeRow, list[NodeRevision] | None]:
        async with connect(kubeconfig) as api:
            await api.check()
            if (found := await api.find(NODES.path("", name))) is None:
                raise UserError(f"there is no node {name}", remedy)
            if not is_edge(found):
                raise UserError(f"{name} is not an edge node", remedy)
            lease = await api.find(LEASES.path(LEASE_NAMESPACE, name))
            rollouts = await readable_rollouts(api)
        vitals = vitals_by_uid([lease] if lease else []).get(found["metadata"]["uid"])
        revisions = [one.on_node(name) for one in rollouts or () if one.may_have_member(name)]
        return node_row(found, vitals, time.time()), None if rollouts is None else revisions

    row, revisions = asyncio.run(read())
    print(
        row_json(row, rollouts=revisions)
        if output is Output.json
        else "\n".join(description(row, time.time(), revisions))
    )
