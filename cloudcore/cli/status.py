"""`cloudcore status`."""

import asyncio
import json
import sys
import time
from typing import Annotated

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from kubetether.errors import UserError
from kubetether.output import Output, OutputFlag, discard_output


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow changes until interrupted.")] = False,
    selector: Annotated[
        str,
        typer.Option(
            "--selector", "-l", metavar="LABELS", help="A label selector for the nodes, such as region=north."
        ),
    ] = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Show each edge node's connection, pending objects, traffic and budget.

    A count that ends in ? is the last one known, and may be out of date. TODAY and MONTH are estimated IP bytes.
    A size after + is that of the images which jobs pulled directly from registries.

    Example:
      cloudcore status -l region=north -w
    """
    from cloudcore.cli.views.rollouts import readable_rollouts
    from cloudcore.cli.views.status_watch import follow
    from cloudcore.ha.pause_secret import read_pause_secret
    from cloudcore.kube.api import connect
    from cloudcore.kube.errors import ApiError
    from cloudcore.summaries import node_text
    from cloudcore.summaries.node_list import list_rows, row_json
    from cloudcore.summaries.rollout_text import held_notices
    from proto.selectors import Selector

    try:
        Selector.parse(selector)
    except ValueError as error:
        raise UserError(f"--selector: {error}", "write it like region=north,tier!=test") from None

    async def work() -> None:
        async with connect(kubeconfig) as api:
            await api.check()
            if watch:
                await follow(api, selector, as_json=output is Output.json)
                return
            rows = await list_rows(api, selector)
            rollouts = await readable_rollouts(api) or []
            paused = bool(node_text.pause_notice(rows))
            try:
                paused |= await read_pause_secret(api, system_namespace) is not None
            except ApiError as error:
                if error.status != 403:  # without access to the pause Secret, the vitals decide
                    raise
        if paused:
            print(node_text.PAUSED, file=sys.stderr, flush=True)
        notices = [
            node_text.frozen_notice(rows),
            *held_notices(rollouts, rows),
            node_text.budget_notice(rows),
        ]
        if output is not Output.json:
            notices.append(node_text.direct_notice(rows))
        for notice in filter(None, notices):
            print(notice, file=sys.stderr, flush=True)
        if output is Output.json:
            print(
                f'{{"paused": {json.dumps(paused)}, "nodes": [',
                ",\n".join(map(row_json, rows)),
                "]}",
                sep="\n",
                flush=True,
            )
        elif rows:
            print("\n".join(node_text.table(rows, time.time())), flush=True)
        else:
            advice = (
                "matches the selector." if selector else "has joined. `cloudcore token` creates a join token."
            )
            print("No edge node", advice, file=sys.stderr)

    try:
        asyncio.run(work())
    except* BrokenPipeError:
        discard_output()
