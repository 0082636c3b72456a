"""`cloudcore pin`."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.watch_namespaces import not_watched_message
from kubetether.errors import UserError
from kubetether.logs import printable

if TYPE_CHECKING:
    from cloudcore.kube.api import Api
    from proto.items import Key
    from proto.json_struct import Json

log = logging.getLogger(__name__)

_MAX_TRIES = 8

ObjectNamespace = Annotated[
    str,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        help="The object's namespace. Default: the namespace of the kubeconfig's context.",
        show_default=False,
    ),
]


def pin(
    target: Annotated[
        str,
        typer.Argument(metavar="KIND/NAME", help="The object, named as for kubectl, such as cm/prices."),
    ],
    nodes: Annotated[
        list[str], typer.Option("--node", metavar="NAME", help="The edge node. Repeat it for several.")
    ],
    namespace: ObjectNamespace = "",
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Keep one object on an edge node. Safe to repeat.

    It stays there until you delete the object, or the ObjectSync whose name this command prints.

    Example:
      cloudcore pin configmap/prices --node till-1 --node till-2 -n shop
    """
    kind, name = split_target(target, namespace)

    from cloudcore.cli.views.watched import as_cloudcore_watches
    from cloudcore.controllers.objectsync.resource import new_object_sync
    from cloudcore.kube.api import connect

    async def work() -> None:
        async with connect(kubeconfig) as api:
            await api.check()
            key, uid = await _find_object(api, kind, namespace or api.namespace, name, system_namespace)
            # A mistake in any node's name must leave no pin behind.
            for node in nodes:
                await _check_node(api, node)
            for node in dict.fromkeys(nodes):
                record = new_object_sync(node, key, uid, receipt=False)
                verb = "pinned" if await write_pin(api, record) else "already pinned"
                address = f"{record['kind'].lower()}/{record['metadata']['name']}"
                print(printable(f"{key} {verb} to {node} ({address})", 2000))
            if not (await as_cloudcore_watches(api, system_namespace)).watches(key.namespace):
                log.warning("the pin has no effect yet, because %s", not_watched_message([key.namespace]))

    asyncio.run(work())


def split_target(target: str, namespace: str) -> tuple[str, str]:
    kind, _, name = target.partition("/")
    if not kind or not is_name(name):
        raise UserError(f"{target!r} is not KIND/NAME", "name the object as in configmap/prices")
    check_namespace(namespace)
    return kind, name


def check_namespace(namespace: str) -> None:
    if namespace and not is_name(namespace):
        raise UserError(f"{namespace!r} is not a namespace's name", "see `kubectl get namespaces`")


def is_name(text: str) -> bool:
    return text not in ("", ".", "..") and text.isprintable() and not set(text) & set("/%")


async def _find_object(
    api: Api, kind_ref: str, namespace: str, name: str, system_namespace: str
) -> tuple[Key, str]:
    from cloudcore.desired.kind_source import is_withheld
    from cloudcore.kube.discovery import find_kind
    from proto.items import Key

    kind = await find_kind(api, kind_ref)
    if kind is None:
        raise UserError(f"the cluster has no kind {kind_ref!r}", "see `kubectl api-resources`")
    resource = kind.resource
    if not kind.watchable:
        raise UserError(f"{resource} cannot be watched, so they cannot be kept in sync", "pin another kind")
    if is_withheld(Key(resource.item_kind, namespace, name), system_namespace):
        raise UserError(
            f"{resource.kind}s in {namespace}, cloudcore's own namespace, never leave the cluster",
            f"put the {resource.kind} in another namespace",
        )
    found = await api.find(resource.path(namespace, name))
    if found is None and resource.namespaced:
        raise UserError(
            f"there is no {resource.kind} {name!r} in the namespace {namespace!r}",
            "create it first, or name its namespace with -n",
        )
    if found is None:
        raise UserError(f"there is no {resource.kind} {name!r}", f"see `kubectl get {resource}`")
    metadata = found["metadata"]
    return Key(resource.item_kind, metadata.get("namespace", ""), name), metadata["uid"]


async def _check_node(api: Api, name: str) -> None:
    from cloudcore.kube.resources import NODES

    node = await api.find(NODES.path(name=name)) if is_name(name) else None
    if node is None:
        raise UserError(f"there is no Node {name!r}", "see `kubectl get nodes`, or run `edgecore join` on it")
    if KEY_ANNOTATION not in (node["metadata"].get("annotations") or {}):
        raise UserError(f"the Node {name!r} is not an edge node", "name a Node that `edgecore join` created")


async def write_pin(api: Api, record: Json) -> bool:
    """Creates the pin, or turns an ObjectSync of that name into it. Returns whether anything changed."""
    from cloudcore.controllers.objectsync.resource import RECEIPT_LABEL
    from cloudcore.kube.errors import ApiError
    from cloudcore.kube.resources import CLUSTER_OBJECT_SYNCS, OBJECT_SYNCS

    namespace, name = record["metadata"].get("namespace", ""), record["metadata"]["name"]
    resource = OBJECT_SYNCS if namespace else CLUSTER_OBJECT_SYNCS
    path = resource.path(namespace, name)
    # cloudcore may create or delete a receipt of this name between any two of these calls.
    for _ in range(_MAX_TRIES):
        found = await api.find(path)
        try:
            if found is None:
                await api.create(resource.path(namespace), record)
            elif (
                RECEIPT_LABEL in (found["metadata"].get("labels") or {})
                or found.get("spec") != record["spec"]
            ):
                await api.patch(path, {"metadata": {"labels": {RECEIPT_LABEL: None}}, "spec": record["spec"]})
            else:
                return False
            return True
        except ApiError as error:
            if error.status == 404 and found is None:
                raise UserError(
                    f"the cluster has no kind {resource.kind}", "run `cloudcore install`"
                ) from error
            if not error.gone and error.status != 409:
                raise
    raise UserError(f"the ObjectSync {name} keeps changing", "try again")
