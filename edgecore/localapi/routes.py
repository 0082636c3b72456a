"""From a request to its answer: the credential, then the path, then whether the kind can be trusted."""

import hmac
import platform
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web

from bus.metrics import PAGE_HEADERS, metrics_page, status_label
from edgecore.localapi.catalog import Catalog, group_of
from edgecore.localapi.filters import Filter
from edgecore.localapi.forms import Form, Objects, Rows, wants_table
from edgecore.localapi.lists import serve_list
from edgecore.localapi.options import flag
from edgecore.localapi.status import Refusal
from edgecore.localapi.watches import Watches
from edgecore.localapi.writes import Admit, Handlers, Read, serve_write, target_of
from edgecore.metrics import API_ERRORS, EDGE_REGISTRY
from edgecore.store import Expired, Store, StoreError
from edgecore.store.queries import Scope
from kubetether import __version__
from proto.items import Key, KindInfo, split_kind

# The Kubernetes release whose read API this one follows.
_VERSION = {
    "major": "1",
    "minor": "34",
    "gitVersion": f"v1.34.0+kubetether-{__version__}",
    "platform": f"{platform.system().lower()}/{platform.machine()}",
} | dict.fromkeys(("gitCommit", "gitTreeState", "buildDate", "goVersion", "compiler"), "")
_NOT_SYNCED = "this node has not finished its first sync with the cloud"
_NO_SUCH_PATH = "the server could not find the requested resource"

# From a query to a document of our own, outside the Kubernetes API.
Page = Callable[[Mapping[str, str]], Awaitable[object]]


class Routes:
    def __init__(
        self, store: Store, token: str, node: str, writes: Handlers, admit: Admit, pages: Mapping[str, Page]
    ) -> None:
        self._pages = pages
        self.watches = Watches(store)
        self._store = store
        self._token = token.encode()
        self._writes = writes
        self._node = node
        self._admit = admit

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            return await self._answer(request)
        except Refusal as error:
            refusal = error
        except Expired as error:
            refusal = Refusal(410, f"{error}; list again from the start")
        except StoreError as error:
            refusal = Refusal(503, str(error))
        API_ERRORS.labels(status_label(refusal.code)).inc()
        response = _json(refusal.status, refusal.code)
        response.headers.update(refusal.headers)
        return response

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        if request.method == "GET" and request.path in ("/healthz", "/livez", "/readyz"):
            if request.path == "/readyz":
                self._store.check()
                self._require_synced()
            return web.Response(text="ok")
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(errors="replace"), self._token):
            remedy = "use the kubeconfig in edgecore's data folder"
            if not token and request.headers.get("User-Agent", "").startswith("kubelet/"):
                remedy += ", and set `rotateCertificates: false`, without which a kubelet sends no token"
            raise Refusal(401, f"Unauthorized: {remedy}")
        resource, _, name = target_of(request) or ("", "", "")
        if request.method != "GET" or (name == self._node and ("GET", resource) in self._writes):
            code, answer = await serve_write(request, self._writes)
            return _json(answer, code)
        if request.path == "/metrics":
            return web.Response(body=metrics_page(EDGE_REGISTRY), headers=PAGE_HEADERS)
        if own_page := self._pages.get(request.path):
            return _json(await own_page(request.query))
        catalog = Catalog(self._store.kinds())
        match [part for part in request.url.parts[1:] if part]:
            case ["version"]:
                document: Any = _VERSION
            case ["api"]:
                document = {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}
            case ["apis"]:
                document = catalog.group_list()
            case ["apis", group]:
                document = catalog.group(group)
            case ["api", "v1"]:
                document = catalog.resource_list("v1")
            case ["apis", group, version]:
                document = catalog.resource_list(f"{group}/{version}")
            case ["api", "v1", *rest]:
                return await self._resource(request, catalog, "v1", rest)
            case ["apis", group, version, *rest]:
                return await self._resource(request, catalog, f"{group}/{version}", rest)
            case _:
                document = None
        if document is None:
            raise Refusal(404, _NO_SUCH_PATH)
        wants_table(request.headers.get("Accept", ""), possible=False)
        return _json(document)

    async def _resource(
        self, request: web.Request, catalog: Catalog, api_version: str, path: list[str]
    ) -> web.StreamResponse:
        table = wants_table(request.headers.get("Accept", ""))
        namespace = ""
        if len(path) > 2 and path[0] == "namespaces":
            namespace, path = path[1], path[2:]
        fields = request.query.get("fieldSelector", "")
        self._admit(Read(f"{api_version}/{path[0]}", fields, request.headers.get("User-Agent", "")))
        name = path[1] if len(path) > 1 else ""
        info = self._loaded_kind(catalog, api_version, path[0])
        if path[2:] not in ([], ["status"]):
            raise Refusal(404, f"the local API does not serve {info.plural}/{path[2]}")
        if (namespace or name) and bool(namespace) != info.namespaced:
            raise Refusal(404, _NO_SUCH_PATH)
        query = request.query
        form: Form = Rows(info, query.get("includeObject") or "Metadata") if table else Objects(info)
        scope = Scope(info.kind, namespace, name)
        wanted = Filter(scope, query.get("labelSelector", ""), fields)
        if flag(query, "watch"):
            return await self.watches.serve(request, wanted, form)
        if not name:
            return await serve_list(request, self._store, wanted, form)
        if row := self._store.row(Key(*scope)):
            return _json(form.single(row))
        group = group_of(info.kind)
        resource = f"{info.plural}.{group}" if group else info.plural
        raise Refusal(404, f'{resource} "{name}" not found', name=name, group=group, kind=info.plural)

    def _loaded_kind(self, catalog: Catalog, api_version: str, plural: str) -> KindInfo:
        """Not loaded is never empty, and never not found: a kubelet would take either for a deletion."""
        unloaded = self._require_synced()
        if info := catalog.at(api_version, plural):
            if self._store.state.is_loaded(info.kind):
                return info
        elif api_version not in unloaded:
            # The plural of a kind that was never described is unknown, so it may be the one asked for.
            undescribed = (kind for kind in unloaded if kind not in catalog.kinds)
            if not any(split_kind(kind)[0] == api_version for kind in undescribed):
                raise Refusal(404, _NO_SUCH_PATH)
        raise Refusal(503, f"{plural} in {api_version} have not been loaded from the cloud yet")

    def _require_synced(self) -> frozenset[str]:
        if self._store.state.unloaded is None:
            raise Refusal(503, _NOT_SYNCED)
        return self._store.state.unloaded


def _json(document: Any, code: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=code, content_type="application/json")
