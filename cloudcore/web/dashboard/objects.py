"""The rows of a node's objects: the versions in its ObjectSyncs, compared with the desired state."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from cloudcore.controllers.nodes.vitals import Vitals
from cloudcore.controllers.objectsync.resource import NOT_STORED, parse_object_sync
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.state import DesiredState
from cloudcore.summaries.delivery import ObjectState, delivery_of, known_state, owners_version
from cloudcore.web.dashboard.redaction import UNNAMED_HOLD
from proto.items import Key, is_frozen, split_kind
from proto.json_struct import Json
from proto.sync.device_status import owner_of


class SyncRecord(NamedTuple):
    """The fields of an ObjectSync that the page needs."""

    node: str
    key: Key  # with the kind as the ObjectSync names it
    object_uid: str
    version: str
    is_receipt: bool


def parse_sync_record(obj: Json) -> SyncRecord:
    record = parse_object_sync(obj)
    key = Key(f"{record.api_version}/{record.kind}", record.namespace, record.object_name)
    return SyncRecord(record.node, key, record.object_uid, record.stored_version, record.is_receipt)


def object_rows(
    node: str,
    records: Iterable[SyncRecord],
    vitals: Vitals | None,
    desired: DesiredState,
    *,
    names: bool = False,
) -> dict[str, Json]:
    """`names` is whether the viewer may see what a rollout's status says."""
    pending = {Key(one.kind, one.namespace, one.name) for one in (vitals.oldest_pending if vitals else ())}
    by_key: dict[Key, list[SyncRecord]] = {key: [] for key in (*pending, *desired.held_keys(node))}
    kinds = desired.kinds_of(node)
    for record in records:
        if record.node == node:
            by_key.setdefault(_key_of(record, kinds, desired), []).append(record)
    rows: dict[str, Json] = {}
    for key in sorted(by_key):
        row = _row(node, key, by_key[key], vitals, desired)
        if "hold" in row and key in desired.staged and not names:
            row["hold"] = UNNAMED_HOLD
        title = f"{row['kind'].lower()} {row['name']}"
        # Two API groups may have a kind of the same name.
        rows[f"{title} {key.kind}" if title in rows else title] = row
    return rows


def _key_of(record: SyncRecord, kinds: set[str], desired: DesiredState) -> Key:
    """A pin may name its kind as `cm` or `configmaps`. The object's UID shows which kind that is."""
    if record.key.kind not in kinds:
        for key in (record.key._replace(kind=kind) for kind in kinds):
            if (item := desired.items.get(key)) and item.object_version.uid == record.object_uid:
                return key
    return record.key


def _row(
    node: str, key: Key, records: list[SyncRecord], vitals: Vitals | None, desired: DesiredState
) -> Json:
    """There are several records while an earlier object of the same name is still on the node."""
    unread = is_frozen(key.kind, desired.frozen)  # then cloudcore's copy may be out of date
    item, view = None if unread else desired.get(node, key), NodeView(desired, node)
    hold = None if unread else desired.held_back(node, key)
    retained = item is None and any(view.is_retained(key, record.object_uid) for record in records)
    frozen = unread or (retained and not hold)
    present = next(
        (record for record in records if item and record.object_uid == item.object_version.uid), None
    )
    stored_version, desired_version = (
        present.version if present else "",
        item.object_version.version if item else "",
    )
    if item and stored_version != desired_version and (owner := owner_of(item.body)) and owner.node == node:
        stored_version = owners_version(stored_version, desired_version, known_state(vitals, time.time()))
    delivery = delivery_of(key, vitals, stored_version, desired_version, frozen=frozen, held=bool(hold))
    row: Json = {
        "kind": split_kind(key.kind)[1],
        "name": f"{key.namespace}/{key.name}".lstrip("/"),
        "state": delivery.state,
    }
    if record := present or next(iter(records), None):
        version = "" if record.version == NOT_STORED else record.version
        row |= {"version": version, "record": "receipt" if record.is_receipt else "pin"}
    if hold:
        row |= {"hold": hold.message, "holdFailed": hold.failed}
    if hold and hold.failed:
        row["state"] = ObjectState.HELD  # the vitals call it refused, for the same cause
    elif pending := delivery.pending:
        row |= {"since": pending.since, "refusal": pending.refusal}
    return row
