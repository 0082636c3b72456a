"""For `cloudcore image cost`: reads cloudcore's answer, and words it."""

import json
from collections import defaultdict
from collections.abc import Sequence

import aiohttp
import msgspec

from cloudcore.controllers.images.node_cost import CostState
from cloudcore.controllers.images.node_cost import NodeCost as NodeCost
from cloudcore.summaries.node_text import size
from cloudcore.summaries.tables import table_lines
from cloudcore.trust.https_client import read_error_reply
from cloudcore.web.remote import CloudcoreClient
from kubetether.errors import UserError
from kubetether.logs import printable

_DOES_NOT_FIT_EXIT_CODE = 3
_UNKNOWN_EXIT_CODE = 4
_MAX_NAMED_NODES = 3
_MAX_CAUSE_CHARS = 1000


async def read_costs(cloud: CloudcoreClient, target: str) -> list[NodeCost]:
    """Sorted by the node's name."""
    async with cloud.call(target) as response:
        if response.status == 404:
            raise UserError(
                "the running cloudcore is too old for `image cost`", "upgrade it to 0.2.0 or later"
            )
        if response.status != 200:
            refusal = await read_error_reply(response)
            raise UserError(refusal.cause, refusal.remedy)
        try:
            costs = [
                msgspec.json.decode(line, type=NodeCost) async for line in response.content if line.strip()
            ]
        except (aiohttp.ClientError, OSError, ValueError):
            raise UserError("cloudcore's answer was cut off", "try again: finished deltas are kept") from None
    return sorted(costs, key=lambda cost: cost.name)


def raise_common_failure(image: str, costs: Sequence[NodeCost], *, has_secret: bool = False) -> None:
    """If the image could be read for no node, and always for one cause, a table would add nothing."""
    if all(cost.digest is None and cost.cause == costs[0].cause for cost in costs):
        cause, _, remedy = printable(costs[0].cause, _MAX_CAUSE_CHARS).partition("; ")
        raise UserError(f"cloudcore cannot read {image}: {cause}", remedy or _remedy(costs[0], has_secret))


def _remedy(cost: NodeCost, has_secret: bool) -> str:
    """For a cause that brings none."""
    if cost.state is not CostState.FAILED:
        return "try again"
    if not cost.cause.startswith("unauthorized"):
        return "check its name, and what the registry has under it"
    return "check its name, and " + (
        "the login in --secret" if has_secret else "give --secret for a private image"
    )


def exit_code(costs: Sequence[NodeCost]) -> int:
    if any(cost.would_fail for cost in costs):
        return _DOES_NOT_FIT_EXIT_CODE
    return _UNKNOWN_EXIT_CODE if any(cost.bytes is None for cost in costs) else 0


def as_json(image: str, costs: Sequence[NodeCost]) -> str:
    return json.dumps({"image": image, "nodes": msgspec.to_builtins(costs)}, indent=2)


def table(costs: Sequence[NodeCost]) -> list[str]:
    rows = [("NODE", "STATE", "BYTES", "DIRECT PULL", "FITS DISK", "FITS BUDGET"), *map(_row, costs)]
    notes = [*_total(costs), *_droppable_bases(costs), *_causes(costs)]
    return [*table_lines(rows), *([""] if notes else []), *notes]


def _row(cost: NodeCost) -> tuple[str, ...]:
    if cost.bytes is None:
        bound = "?" if cost.max_bytes is None else f"up to {size(cost.max_bytes)}"
        return cost.name, cost.state, bound, bound, "?", "?"
    disk = f"needs {size(cost.disk_bytes or 0)} of {size(cost.free_bytes or 0)}"
    budget = "no budget" if cost.fits_budget else "see below"
    if cost.budget_left_bytes is not None:
        budget = f"{size(max(0, cost.budget_left_bytes))} left"
    fits = _answer(cost.fits_disk, disk), _answer(cost.fits_budget, budget)
    return cost.name, cost.state, size(cost.bytes), size(cost.direct_bytes or 0), *fits


def _answer(fits: bool | None, detail: str) -> str:
    return f"{'yes' if fits else 'NO'} ({detail})"


def _total(costs: Sequence[NodeCost]) -> list[str]:
    planned = [cost for cost in costs if cost.bytes is not None]
    if len(planned) < 2:
        return []
    link, direct = sum(cost.bytes or 0 for cost in planned), sum(cost.direct_bytes or 0 for cost in planned)
    return [
        f"The {len(planned)} planned nodes would take {size(link)}, and {size(direct)} with direct pulls."
    ]


def _droppable_bases(costs: Sequence[NodeCost]) -> list[str]:
    if all(cost.fits_disk is not False for cost in costs):
        return []
    return [
        "Bases do not count as free disk. A node that has some may drop them, and the image may then fit."
    ]


def _causes(costs: Sequence[NodeCost]) -> list[str]:
    by_cause = defaultdict[str, list[str]](list)
    for cost in costs:
        if cost.cause:
            by_cause[cost.cause].append(cost.name)
    lines = []
    for cause, names in by_cause.items():
        more = f" and {len(names) - _MAX_NAMED_NODES} more" if len(names) > _MAX_NAMED_NODES else ""
        lines.append(f"{', '.join(names[:_MAX_NAMED_NODES])}{more}: {printable(cause, _MAX_CAUSE_CHARS)}")
    return lines
