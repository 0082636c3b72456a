"""The response formats, chosen by the Accept header: whole objects, PartialObjectMetadata or a Table."""

from collections.abc import Collection
from typing import Any

import msgspec

from edgecore.localapi.columns import columns_of
from edgecore.localapi.errors import StatusError
from edgecore.store.schema import Row
from proto.items import KindInfo, split_kind

JSON_ONLY = (
    "the local API speaks only application/json; set `contentType: application/json` in the kubelet's "
    "configuration, --kube-api-content-type=application/json for kube-proxy, or the Accept header"
)
TABLE = "Table"
METADATA = "PartialObjectMetadata"
METADATA_LIST = "PartialObjectMetadataList"
_META_VERSION = "meta.k8s.io/v1"
_JSON_TYPES = ("application/json", "application/*", "*/*")
_shallow = msgspec.json.Decoder(dict[str, msgspec.Raw])


def choose_format(accept: str, possible: Collection[str] = ()) -> str:
    """Returns the client's first `as=` that is possible, or "" for plain objects. Raises 406 if none fits."""
    for offer in (accept.replace(" ", "") or "*/*").split(","):
        media_type, *rest = offer.split(";")
        parameters = dict(parameter.partition("=")[::2] for parameter in rest)
        if media_type.lower() not in _JSON_TYPES:
            continue
        if "as" not in parameters:
            return ""
        if parameters["as"] in possible and parameters.get("v") == "v1":
            return parameters["as"]
    raise StatusError(406, JSON_ONLY)


def with_local_version(row: Row) -> Any:
    """A stored body with the local resourceVersion put in. Only its metadata is parsed."""
    fields: dict[str, Any] = _shallow.decode(row.body)
    fields["metadata"] = _shallow.decode(fields["metadata"])
    fields["metadata"]["resourceVersion"] = str(row.version)
    return fields


class ObjectFormat:
    items_field = "items"

    def __init__(self, info: KindInfo) -> None:
        self._api_version, self._kind = split_kind(info.kind)

    def envelope(self) -> dict[str, Any]:
        return {"kind": f"{self._kind}List", "apiVersion": self._api_version}

    def list_item(self, row: Row) -> Any:
        return with_local_version(row)

    single = list_item

    def bookmark(self, metadata: dict[str, Any]) -> Any:
        return {"kind": self._kind, "apiVersion": self._api_version, "metadata": metadata}


class MetadataFormat(ObjectFormat):
    def __init__(self) -> None:
        self._api_version, self._kind = _META_VERSION, METADATA

    def list_item(self, row: Row) -> Any:
        return _partial(with_local_version(row))

    single = list_item


def _partial(obj: Any) -> dict[str, Any]:
    return {"kind": METADATA, "apiVersion": _META_VERSION, "metadata": obj["metadata"]}


class TableFormat:
    items_field = "rows"

    def __init__(self, info: KindInfo, include: str) -> None:
        if include not in ("None", "Metadata", "Object"):
            raise StatusError(400, f"includeObject must be None, Metadata or Object, not {include!r}")
        self._columns = columns_of(info)
        self._include = include

    def envelope(self) -> dict[str, Any]:
        definitions = [
            {
                "name": column.name,
                "type": column.type,
                "format": "" if position else "name",
                "description": "",
                "priority": column.priority,
            }
            for position, column in enumerate(self._columns)
        ]
        return {"kind": TABLE, "apiVersion": _META_VERSION, "columnDefinitions": definitions}

    def list_item(self, row: Row) -> Any:
        obj = msgspec.json.decode(row.body)
        obj["metadata"]["resourceVersion"] = str(row.version)
        cells = [column.cell(obj) for column in self._columns]
        return {"cells": cells, "object": {"Object": obj, "Metadata": _partial(obj)}.get(self._include)}

    def single(self, row: Row) -> Any:
        return self.envelope() | {
            "metadata": {"resourceVersion": str(row.version)},
            "rows": [self.list_item(row)],
        }

    def bookmark(self, metadata: dict[str, Any]) -> Any:
        return self.envelope() | {"metadata": metadata, "rows": []}


ResponseFormat = ObjectFormat | TableFormat
