"""Lists the edge nodes and their vitals from the API server, once."""

import json
import time
from typing import cast

import msgspec

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, vitals_by_uid
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import find_condition
from cloudcore.kube.metadata_list import list_metadata
from cloudcore.kube.node_budget import BUDGET_ANNOTATION
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.resources import LEASES, NODES
from cloudcore.summaries.node_row import NodeRow, node_row
from proto.json_struct import Json
from proto.sync.status_conditions import BUDGET_CONDITION

_PAGE_NODES = 1000


def is_edge(node: Json) -> bool:
    return bool((node["metadata"].get("annotations") or {}).get(KEY_ANNOTATION))


def part_for_row(node: Json) -> Json | None:
    """What `node_row` reads of a Node, or None unless it is an edge node."""
    if not is_edge(node):
        return None
    metadata = {name: node["metadata"].get(name) for name in ("name", "uid", "labels")}
    metadata["annotations"] = {BUDGET_ANNOTATION: node["metadata"]["annotations"].get(BUDGET_ANNOTATION)}
    condition = find_condition(node.get("status") or {}, BUDGET_CONDITION)
    return {"metadata": metadata, "status": {"conditions": [condition] if condition else []}}


async def list_rows(api: Api, selector: str) -> list[NodeRow]:
    listed = api.list_all(NODES.path(), limit=_PAGE_NODES, labelSelector=selector)
    nodes = [part async for node in listed if (part := part_for_row(node))]
    found, now = vitals_by_uid(await list_metadata(api, LEASES.path(LEASE_NAMESPACE))), time.time()
    return [node_row(node, found.get(node["metadata"]["uid"]), now) for node in nodes]


def row_json(row: NodeRow | Json, **more: object) -> str:
    """One line of ASCII. Unlike the stored form it has every field, so a script need not know the defaults."""
    return json.dumps(cast(Json, _with_defaults(row)) | msgspec.to_builtins(more))


def _with_defaults(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        values = map(_with_defaults, msgspec.structs.astuple(value))
        return dict(zip(value.__struct_encode_fields__, values, strict=True))
    return [_with_defaults(member) for member in value] if isinstance(value, tuple) else value
