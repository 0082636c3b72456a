"""Answers discovery, get, list and watch from the store. Whoever calls it has decided that the client may read."""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from aiohttp import web

from edgecore.localapi.discovery import ServedKinds
from edgecore.localapi.errors import StatusError, not_found
from edgecore.localapi.filters import ObjectFilter
from edgecore.localapi.formats import (
    METADATA,
    METADATA_LIST,
    TABLE,
    MetadataFormat,
    ObjectFormat,
    ResponseFormat,
    TableFormat,
    choose_format,
)
from edgecore.localapi.lists import ObjectSelection, serve_list
from edgecore.localapi.query import query_number
from edgecore.localapi.request_info import RequestInfo
from edgecore.localapi.sending import MAX_UNSENT_BYTES, ResponseWriter, SendBudget, send_document
from edgecore.localapi.watches import MAX_WATCHES, WatchHook, WatchServer, WatchStop
from edgecore.store import Store
from edgecore.store.queries import Scope
from kubetether import __version__
from proto.items import Key, KindInfo, split_kind

NO_SUCH_PATH = "the server could not find the requested resource"

# The Kubernetes release whose read API this one follows.
_VERSION = {
    "major": "1",
    "minor": "34",
    "gitVersion": f"v1.34.0+kubetether-{__version__}",
    "platform": f"{platform.system().lower()}/{platform.machine()}",
} | dict.fromkeys(("gitCommit", "gitTreeState", "buildDate", "goVersion", "compiler"), "")
_NOT_SYNCED = "this node has not finished its first sync with the cloud"


def accepted_format(request: web.Request, read: RequestInfo) -> str:
    """As `choose_format`, among the formats that this read can have."""
    metadata_kind = METADATA if read.name or read.is_watch else METADATA_LIST
    return choose_format(request.headers.get("Accept", ""), (TABLE, metadata_kind))


class ReadServer:
    """Each listener has its own, so that the clients of one cannot use up the other's watches or send buffer."""

    def __init__(
        self, store: Store, max_watches: int = MAX_WATCHES, max_unsent_bytes: int = MAX_UNSENT_BYTES
    ) -> None:
        self.watches = WatchServer(store, max_watches)
        self._budget = SendBudget(max_unsent_bytes)
        self._store = store

    async def send_json(
        self, request: web.Request, document: Any, code: int = 200, headers: Mapping[str, str] = {}
    ) -> web.StreamResponse:
        writer = ResponseWriter(self._budget, request, urgent=request.method != "GET")
        writer.response.set_status(code)
        writer.response.headers.update(headers)
        return await send_document(writer, lambda: msgspec.json.encode(document))

    async def serve_discovery(self, request: web.Request, segments: Sequence[str]) -> web.StreamResponse:
        """Serves `/version` too."""
        served = ServedKinds(self._store.kinds())
        match segments:
            case ["version"]:
                document: Any = _VERSION
            case ["api"]:
                document = {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}
            case ["apis"]:
                document = served.group_list()
            case ["apis", group]:
                document = served.group(group)
            case ["api", "v1"]:
                document = served.resource_list("v1")
            case ["apis", group, version]:
                document = served.resource_list(f"{group}/{version}")
            case _:
                document = None
        if document is None:
            raise StatusError(404, NO_SUCH_PATH)
        choose_format(request.headers.get("Accept", ""))
        return await self.send_json(request, document)

    async def serve_objects(
        self,
        request: web.Request,
        read: RequestInfo,
        accepted_as: str,
        *,
        runs_pods: bool = False,
        stop: WatchStop | None = None,
        hook: WatchHook | None = None,
    ) -> web.StreamResponse:
        query, info = request.query, self._loaded_kind(read)
        if read.subresource not in ("", "status"):
            subresource = read.subresource.partition("/")[0]
            raise StatusError(404, f"the local API does not serve {info.plural}/{subresource}")
        if (read.namespace or read.name) and bool(read.namespace) != info.namespaced:
            raise StatusError(404, NO_SUCH_PATH)
        response_format: ResponseFormat = MetadataFormat() if accepted_as else ObjectFormat(info)
        if accepted_as == TABLE:
            response_format = TableFormat(info, query.get("includeObject") or "Metadata")
        scope = Scope(info.kind, read.namespace, read.name)
        object_filter = ObjectFilter(scope, query.get("labelSelector", ""), query.get("fieldSelector", ""))
        writer = ResponseWriter(self._budget, request, urgent=runs_pods)
        if read.name and not read.is_watch:
            return await send_document(
                writer, lambda: self._encode_object(read, Key(*scope), response_format)
            )
        # A client that names a version is relisting for a cache, and drops from it whatever the answer lacks.
        must_be_complete = (
            runs_pods or bool(object_filter.scope.name) or query_number(query, "resourceVersion") > 0
        )
        selection = ObjectSelection(self._store, object_filter, writer, must_be_complete=must_be_complete)
        if read.is_watch:
            return await self.watches.serve(
                request, selection, response_format, writer, stop or WatchStop(), hook
            )
        return await serve_list(request, self._store, selection, response_format, writer)

    def require_synced(self) -> frozenset[str]:
        """Returns the kinds that are not loaded."""
        if self._store.state.unloaded is None:
            raise StatusError(503, _NOT_SYNCED)
        return self._store.state.unloaded

    def _encode_object(self, read: RequestInfo, key: Key, response_format: ResponseFormat) -> bytes:
        if row := self._store.row(key):
            return msgspec.json.encode(response_format.single(row))
        raise not_found(read.group, read.plural, key.name)

    def _loaded_kind(self, read: RequestInfo) -> KindInfo:
        """A kind that is not loaded gets 503, never 404 or an empty list: a kubelet would take those for a deletion."""
        unloaded, served = self.require_synced(), ServedKinds(self._store.kinds())
        if info := served.by_plural(read.api_version, read.plural):
            if self._store.state.is_loaded(info.kind):
                return info
        elif read.api_version not in unloaded:
            # The plural of a kind that was never described is unknown, so it may be the one asked for.
            undescribed = (kind for kind in unloaded if kind not in served.kinds)
            if not any(split_kind(kind)[0] == read.api_version for kind in undescribed):
                raise StatusError(404, NO_SUCH_PATH)
        raise StatusError(503, f"{read.plural} in {read.api_version} have not been loaded from the cloud yet")
