"""`cloudcore status -w`: redraws the table on a terminal, and otherwise appends each row that changes."""

import asyncio
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, vitals_by_uid
from cloudcore.kube.api import Api
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import LEASES, NODES
from cloudcore.summaries import node_text
from cloudcore.summaries.node_list import part_for_row, row_json
from cloudcore.summaries.node_row import NodeRow, node_row
from cloudcore.summaries.tables import aligned
from kubetether.logs import printable

_REFRESH_SECONDS = 0.5
_URGENCY = {"failing": 0, "unknown": 1, "offline": 2, "pending": 3, "in-step": 4}


async def follow(api: Api, selector: str, *, as_json: bool) -> None:
    nodes = Informer(api, NODES, part_for_row, lambda *_: None, label_selector=selector)
    leases = Informer(
        api, LEASES, lambda obj: vitals_by_uid([obj]), lambda *_: None, namespace=LEASE_NAMESPACE
    )

    async def views() -> AsyncIterator[list[NodeRow]]:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            loaded = nodes.loaded.is_set() and leases.loaded.is_set()
            if (problem := nodes.problem or leases.problem) and not problem.transient and not loaded:
                raise problem
            if loaded:
                now = time.time()
                yield [
                    node_row(node, leases.objects.get((LEASE_NAMESPACE, name), {}).get(uid), now)
                    for (_, name), node in sorted(nodes.objects.items())
                    if node and (uid := node["metadata"]["uid"])
                ]

    def read_problem() -> str:
        problem = nodes.problem or leases.problem
        return f"OUT OF DATE: {printable(problem.message)}" if problem else ""

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(nodes.run(), name="nodes")
        tasks.create_task(leases.run(), name="leases")
        await (
            _redraw(views(), read_problem)
            if sys.stdout.isatty() and not as_json
            else _append(views(), as_json)
        )


async def _redraw(views: AsyncIterator[list[NodeRow]], read_problem: Callable[[], str]) -> None:
    """Nodes that need attention come first, because only a few fit on the screen."""
    async for rows in views:
        columns, height = shutil.get_terminal_size()
        shown = sorted(rows, key=lambda row: (_URGENCY[row.state], not (row.budget and row.budget.wait)))[
            : max(height - 3, 1)
        ]
        more = f"; {len(rows) - len(shown)} not shown" if len(shown) < len(rows) else ""
        summary = (
            node_text.pause_notice(rows),
            node_text.state_counts(rows) + more,
            node_text.frozen_notice(rows),
            node_text.budget_notice(rows),
            node_text.direct_notice(rows),
        )
        lines = [*node_text.table(shown, time.time()), read_problem() or "  ".join(filter(None, summary))]
        print(
            "\x1b[H",
            *(f"{printable(line, columns - 1)}\x1b[K\n" for line in lines),
            "\x1b[J",
            sep="",
            end="",
            flush=True,
        )


async def _append(views: AsyncIterator[list[NodeRow]], as_json: bool) -> None:
    printed: dict[str, object] = {}
    widths: list[int] = []
    notice = frozen_notice = ""
    async for rows in views:
        if notice != (notice := node_text.pause_notice(rows)):
            print(notice or "Delivery is resumed.", file=sys.stderr, flush=True)
        if frozen_notice != (frozen_notice := node_text.frozen_notice(rows)):
            print(frozen_notice or "No object is known to be frozen.", file=sys.stderr, flush=True)
        now, latest = time.time(), {row.name: node_text.watched_fields(row) for row in rows}
        changed = [row for row in rows if printed.get(row.name) != latest[row.name]]
        gone, printed = sorted(printed.keys() - latest.keys()), latest
        if as_json:
            lines = [*map(row_json, changed), *(row_json({"name": name, "state": "gone"}) for name in gone)]
        else:
            cells = [node_text.cells(row, now) for row in changed]
            cells += [node_text.empty_cells(name, "gone") for name in gone]
            if not widths:
                widths = [max(width, 8) for width in node_text.widths_of(cells)]
                cells.insert(0, node_text.HEADINGS)
            lines = [aligned(line, widths) for line in cells]
        if lines:
            print("\n".join(lines), flush=True)
