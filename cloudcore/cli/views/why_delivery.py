"""For `cloudcore why`: whether a node has an object's current version, by its receipt and its vitals."""

import time
from datetime import UTC, datetime

from cloudcore.cli.views.explanation import BY_RECEIPT, Explanation
from cloudcore.cli.views.why_services import slice_variant
from cloudcore.cli.views.why_templates import explain_template
from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, vitals_by_uid
from cloudcore.controllers.objectsync.resource import (
    NOT_STORED,
    object_sync_name,
    object_sync_resource,
    parse_object_sync,
)
from cloudcore.desired.logins import EMPTY_SECRET_VERSION
from cloudcore.desired.nodes import Node, synced_item
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import timestamp
from cloudcore.kube.resources import LEASES
from cloudcore.summaries.delivery import KnownState, delivery_of, known_state, owners_version
from proto.items import Key
from proto.json_struct import Json
from proto.sync.status_overlay import ENDPOINT_SLICE

_OWNS_STATUS = "the node owns its status, which its receipt does not follow"


async def explain_delivery(
    api: Api,
    explanation: Explanation,
    key: Key,
    node: Node,
    obj: Json | None,
    *,
    owns_status: bool,
    only_for_pulls: bool,
) -> None:
    """Call this once the reasons are known."""
    if explanation.reasons:
        explanation.frozen.clear()  # whatever assigns the object also keeps it up to date
    held = bool(explanation.reasons and explanation.rollout and explanation.rollout.held)
    stored, version, notes = "", "", []
    if obj and (explanation.reasons or explanation.frozen):
        item = synced_item(obj)
        if key.kind == ENDPOINT_SLICE and node.has_kubelet:
            item = await slice_variant(api, node, item)
        if (filled := explain_template(explanation, node, item, held=held)) is None:
            explanation.current, explanation.delivery = False, "the node keeps its last good version, if any"
            return
        version, name = filled, object_sync_name(node.name, obj["metadata"]["uid"])
        record = await api.find(object_sync_resource(key.namespace).path(key.namespace, name))
        stored = parse_object_sync(record).stored_version if record else ""
        if only_for_pulls and stored == EMPTY_SECRET_VERSION:
            version = stored  # its images come over the link
        proven = owners_version(stored, version, KnownState()) if owns_status else stored
        notes.append(_receipt_note(stored, version) if proven == stored else _OWNS_STATUS)
        # This much is known even if the caller may not read the Lease.
        explanation.current, explanation.delivery = (
            delivery_of(key, None, proven, version, held=held).current,
            notes[0],
        )
    lease = await api.find(LEASES.path(LEASE_NAMESPACE, node.name))
    if (vitals := vitals_by_uid([lease] if lease else []).get(node.uid)) is None:
        return
    known = known_state(vitals, time.time())
    if key.kind in known.frozen_kinds:
        explanation.frozen.append(f"cloudcore cannot read {key.kind}")
    elif known.frozen and vitals.frozen and str(key) in vitals.frozen.names and not version:
        explanation.frozen.append(
            "its policy was deleted a moment ago, or names a kind that cannot be resolved"
        )
    if owns_status and obj:
        is_recent = _time(vitals.written_at) > _edited_at(obj)
        stored = owners_version(stored, version, known if is_recent else KnownState())
    delivery = delivery_of(key, vitals, stored, version, frozen=bool(explanation.frozen), held=held)
    explanation.current = delivery.current
    if pending := delivery.pending:
        what = "its removal" if pending.removal else "it"
        notes += [f"{what} has been pending since {_time(pending.since)}", pending.refusal]
    elif explanation.reasons and (delivery.current is None or _OWNS_STATUS in notes):
        if known.is_in_sync:
            notes.append(f"nothing was pending for the node at {_time(vitals.written_at)}")
        elif last := known.last_counts:
            notes.append(f"what is pending for the node has not been known since {_time(last.at)}")
    if notes and not vitals.connected:
        notes.append("the node is offline")
    explanation.delivery = "; ".join(filter(None, notes))


def _receipt_note(stored: str, version: str) -> str:
    if not stored:
        return "no receipt says which version the node has"
    has = "no version" if stored == NOT_STORED else f"version {stored}"
    now = "the current one" if stored == version else f"and the current one is {version}"
    return f"{BY_RECEIPT} the node has {has}, {now}"


def _time(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))


def _edited_at(obj: Json) -> str:
    """The time of the last write to anything but its status."""
    writes = (one for one in obj["metadata"].get("managedFields") or () if one.get("subresource") != "status")
    return str(max([obj["metadata"]["creationTimestamp"], *(one.get("time", "") for one in writes)]))
