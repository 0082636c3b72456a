"""Lists the edge nodes and their vitals from the API server, once."""

import json
import time
from typing import cast

import msgspec

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, vitals_by_uid
from cloudcore.kube.api import Api
from cloudcore.kube.metadata_list import list_metadata
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.resources import LEASES, NODES
from cloudcore.summaries.node_row import NodeRow, node_row
from proto.json_struct import Json


def is_edge(node: Json) -> bool:
    return bool((node["metadata"].get("annotations") or {}).get(KEY_ANNOTATION))


async def list_rows(api: Api, selector: str) -> list[NodeRow]:
    nodes = await list_metadata(api, NODES.path(), selector)
    found, now = vitals_by_uid(await list_metadata(api, LEASES.path(LEASE_NAMESPACE))), time.time()
    return [node_row(node, found.get(node["metadata"]["uid"]), now) for node in nodes if is_edge(node)]


def row_json(row: NodeRow | Json, **more: object) -> str:
    """One line of ASCII. Unlike the stored form it has every field, so a script need not know the defaults."""
    return json.dumps(cast(Json, _with_defaults(row)) | msgspec.to_builtins(more))


def _with_defaults(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        values = map(_with_defaults, msgspec.structs.astuple(value))
        return dict(zip(value.__struct_encode_fields__, values, strict=True))
    return [_with_defaults(member) for member in value] if isinstance(value, tuple) else value
