"""`cloudcore why`."""

from __future__ import annotations

import asyncio
import json
from typing import TYPE_CHECKING, Annotated

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from cloudcore.cli.pin import ObjectNamespace, is_name, split_target
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.output import Output, OutputFlag

if TYPE_CHECKING:
    from cloudcore.cli.views.explanation import Explanation
    from proto.items import Key

_NOTHING_EXIT_CODE = 3


def why(
    target: Annotated[
        str,
        typer.Argument(metavar="KIND/NAME", help="The object, named as for kubectl, such as cm/prices."),
    ],
    node: Annotated[str, typer.Option("--node", metavar="NAME", help="The edge node.")],
    namespace: ObjectNamespace = "",
    output: OutputFlag = Output.table,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Show which pin, policy or pod assigns an object to a node, or why none does.

    Exits with 0 if the object is assigned to the node, and with 3 if it is not.

    Example:
      cloudcore why configmap/prices --node till-1 -n shop
    """
    kind_ref, name = split_target(target, namespace)
    if not is_name(node):
        raise UserError(f"{node!r} is not a Node's name", "see `kubectl get nodes`")

    import msgspec

    from cloudcore.cli.views.watched import as_cloudcore_watches
    from cloudcore.cli.views.why import Explainer
    from cloudcore.cli.views.why_text import explanation_lines
    from cloudcore.kube.api import connect
    from cloudcore.kube.discovery import find_kind
    from proto.items import Key

    async def work() -> tuple[Key, Explanation]:
        async with connect(kubeconfig) as api:
            await api.check()
            kind = await find_kind(api, kind_ref)
            if kind is None:
                raise UserError(f"the cluster has no kind {kind_ref!r}", "see `kubectl api-resources`")
            resource = kind.resource
            key = Key(resource.item_kind, (namespace or api.namespace) if resource.namespaced else "", name)
            watched = await as_cloudcore_watches(api, system_namespace)
            return key, await Explainer(watched, resource, key, system_namespace).explain(node)

    key, explanation = asyncio.run(work())
    if output is Output.json:
        document = {
            "object": key._asdict(),
            "node": node,
            "wanted": bool(explanation.reasons),
            "reasons": explanation.reasons,
            "current": explanation.current,
            "delivery": explanation.delivery,
            "rollout": msgspec.to_builtins(explanation.rollout),
            "frozen": explanation.frozen,
            "warnings": explanation.warnings,
            "obstacles": explanation.obstacles,
            "nearMisses": [miss._asdict() for miss in explanation.near_misses],
            "unchecked": explanation.unchecked,
        }
        print(json.dumps(document, indent=2))
    else:
        for line in explanation_lines(key, node, explanation):
            print(printable(line, 2000))
    if not explanation.reasons:
        raise typer.Exit(_NOTHING_EXIT_CODE)
