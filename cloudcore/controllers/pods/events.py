"""Writes a kubelet's events about its Node and its pods. cloudcore sets their names, times and source host."""

import hashlib
import time
from datetime import UTC, datetime, timedelta

from cloudcore.controllers.pods.ownership import Ownership
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import timestamp
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import EVENTS
from kubetether.rates import TokenBucket
from proto.items import Key
from proto.json_struct import Json
from proto.rpc import EventData, EventSeries, unpack_events
from proto.sync.status_overlay import POD

_PER_SECOND = 1
_BURST = 600


class KubeletEventWriter:
    def __init__(self, api: Api, ownership: Ownership) -> None:
        self._api = api
        self._ownership = ownership
        self._rate_limits: dict[str, TokenBucket] = {}
        self._writing: set[str] = set()

    def forget(self, node: str) -> None:
        self._rate_limits.pop(node, None)

    async def answer(self, node: str, body: bytes) -> bytes:
        if not self._ownership.has_kubelet(node):
            # A kubelet's first events can come before its Node shows it, and the edge retries after a 503.
            raise ApiError(503, "ServiceUnavailable", f"the Node {node} has no kubelet")
        if node in self._writing:
            raise ApiError(429, "TooManyRequests", "the node's previous events are still being written")
        self._writing.add(node)
        try:
            await self._write_batch(node, body)
        finally:
            self._writing.discard(node)
        return b""

    async def _write_batch(self, node: str, body: bytes) -> None:
        """If the API server refuses one event, the others are still written."""
        self._take_ration(node)  # for the first event, before any work is done
        refusal = None
        for number, series in enumerate(unpack_events(body)):
            if number:
                self._take_ration(node)
            if involved := self._involved_object(node, series.event_data):
                try:
                    await self._write(node, _event(node, involved, series))
                except ApiError as error:
                    if error.transient:
                        raise
                    refusal = error
        if refusal:
            raise refusal

    def _take_ration(self, node: str) -> None:
        if not self._rate_limits.setdefault(node, TokenBucket(_PER_SECOND, _BURST)).take(time.monotonic()):
            raise ApiError(429, "TooManyRequests", f"more than {_PER_SECOND} event a second")

    def _involved_object(self, node: str, data: EventData) -> Json | None:
        involved = {"apiVersion": "v1", "kind": data.kind, "name": data.name}
        if data.kind == "Node" and data.name == node:
            return involved | {"uid": node}  # as a kubelet sets it, and `kubectl describe` expects it
        if data.kind == "Pod" and self._ownership.find(node, Key(POD, data.namespace, data.name), data.uid):
            return involved | {"namespace": data.namespace, "uid": data.uid, "fieldPath": data.field_path}
        return None

    async def _write(self, node: str, event: Json) -> None:
        api, metadata = self._api.as_node(node), event["metadata"]
        try:
            await api.create(EVENTS.path(metadata["namespace"]), event)
        except ApiError as error:
            if error.status != 409:
                raise
            repeat = {field: event[field] for field in ("count", "message", "lastTimestamp")}
            await api.patch(EVENTS.path(metadata["namespace"], metadata["name"]), repeat)


def _event(node: str, involved: Json, series: EventSeries) -> Json:
    data = series.event_data
    suffix = hashlib.sha256(f"{node}/{involved['uid']}/{series.id}".encode()).hexdigest()[:16]
    return {
        "metadata": {
            "namespace": involved.get("namespace", "default"),
            "name": f"{data.name[:200].rstrip('.-')}.{suffix}",
        },
        "involvedObject": involved,
        "source": {"component": data.component, "host": node},
        "reportingComponent": data.component,
        "reportingInstance": node,
        "type": "Warning" if data.type == "Warning" else "Normal",
        "reason": data.reason,
        "message": data.message,
        "count": series.count,
        "firstTimestamp": _ago(series.first_age_seconds),
        "lastTimestamp": _ago(series.last_age_seconds),
    }


def _ago(seconds: int) -> str:
    return timestamp(datetime.now(UTC) - timedelta(seconds=seconds))
