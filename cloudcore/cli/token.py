"""`cloudcore token`.

`list` and `revoke` are arguments and not subcommands, so that every form takes its flags in any position.
"""

from __future__ import annotations

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from cloudcore.kube.node_metadata import EDGE_LABEL, HOSTNAME_LABEL
from cloudcore.summaries.tables import table_lines
from kubetether.durations import parse_duration
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.output import Output
from proto.names import is_node_name
from proto.selectors import Selector
from proto.token import token_id

if TYPE_CHECKING:
    from cloudcore.kube.api import Api
    from cloudcore.trust.tokens import TokenRecord

_MAX_USES = 1_000_000
_MAX_LABELS = 64
_MAX_CELL_LENGTH = 400
_SET_AT_JOIN = (EDGE_LABEL, HOSTNAME_LABEL)
_RESTRICTIONS = {"dedicated": "dedicated", "noKubelet": "no-kubelet"}  # in JSON, and in the table


def token(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[list | revoke ID]", help="List the tokens, or revoke one. Default: create one."
        ),
    ] = None,
    ttl: Annotated[
        str, typer.Option(metavar="DURATION", help="How long the token is valid, such as 90m or 7d.")
    ] = "1d",
    uses: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=_MAX_USES,
            help="How many devices may join. Default: any number, or one with --replace.",
        ),
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Allow only a node of this name to join.")
    ] = None,
    node_prefix: Annotated[
        str | None,
        typer.Option(metavar="PREFIX", help="Allow only nodes whose names begin with this to join."),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A label for each Node that joins. Repeat it for several."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Let a new device take over the Node that --node names.")
    ] = False,
    dedicated: Annotated[
        bool,
        typer.Option(
            "--dedicated", help="Send each Node only pods that tolerate the taint kubetether.io/edge by name."
        ),
    ] = False,
    no_kubelet: Annotated[
        bool, typer.Option("--no-kubelet", help="Send each Node no pods, even if its device runs a kubelet.")
    ] = False,
    output: Annotated[
        Output, typer.Option("--output", "-o", metavar="FORM", help="The output of `list`: table or json.")
    ] = Output.table,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Create and print a join token for devices, or list or revoke tokens.

    The cluster keeps only a token's hash, so the token cannot be shown again.

    Example:
      TOKEN=$(cloudcore token --dedicated --node-prefix till- --uses 20 --label region=north)
      cloudcore token --no-kubelet --node sensor-7 --uses 1
      cloudcore token --replace --node till-1
      cloudcore token list
    """
    from cloudcore.kube.api import connect
    from cloudcore.trust.authority import load_authority
    from cloudcore.trust.tokens import TokenOptions, create_token, sweep_tokens

    async def make() -> None:
        lifetime = parse_duration(ttl, "--ttl")
        _check_node(node, replace)
        _check_prefix(node_prefix, node)
        options = TokenOptions(
            uses or (1 if replace else None),
            node,
            _parse_labels(label or []),
            replace,
            dedicated,
            no_kubelet,
            node_prefix,
        )
        async with connect(kubeconfig) as api:
            await api.check()
            authority = await load_authority(api, system_namespace)
            print((await create_token(api, system_namespace, authority.pin, lifetime, options)).reveal())
            await sweep_tokens(api, system_namespace)

    async def list_or_revoke(revoked_id: str | None) -> None:
        async with connect(kubeconfig) as api:
            await api.check()
            await (
                _revoke(api, system_namespace, revoked_id)
                if revoked_id
                else _list(api, system_namespace, output)
            )

    # Errors quote no argument, because it may be a token.
    match words or []:
        case []:
            asyncio.run(make())
        case ["list"]:
            asyncio.run(list_or_revoke(None))
        case ["revoke", text]:
            if (revoked_id := token_id(text)) is None:
                raise UserError("that is neither a token nor its id", "`cloudcore token list` shows the ids")
            asyncio.run(list_or_revoke(revoked_id))
        case _:
            raise UserError(
                "the arguments are not understood",
                "write `cloudcore token`, `cloudcore token list` or `cloudcore token revoke ID`",
            )


def _check_node(node: str | None, replace: bool) -> None:
    if replace and node is None:
        raise UserError("--replace needs --node", "name the Node whose device is replaced")
    if node is not None and not is_node_name(node):
        raise UserError(
            f"--node {node[:260]!r} is not a valid Node name",
            "give up to 253 lower-case letters, digits, and inner dashes or dots",
        )


def _check_prefix(prefix: str | None, node: str | None) -> None:
    if prefix is None:
        return
    if node is not None:
        raise UserError("--node allows one name, and --node-prefix many", "drop one of the two")
    if not (prefix and is_node_name(f"{prefix}0")):
        raise UserError(
            f"--node-prefix {prefix[:260]!r} cannot begin a Node name",
            "write it like till-, with lower-case letters, digits, dashes or dots",
        )


def _parse_labels(texts: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    remedy = "write it like region=north, with one --label for each"
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--label {text[:80]!r} is not KEY=VALUE", remedy)
        try:
            Selector.from_spec({"matchLabels": {key: value}})
        except ValueError as error:
            raise UserError(f"--label: {error}", remedy) from None
        if "/" in key and not is_node_name(key.partition("/")[0]):
            raise UserError(f"--label: {key!r} is not a valid label key", remedy)
        if key in _SET_AT_JOIN:
            raise UserError(f"the label {key} is set by the join itself", "leave it out")
        if labels.setdefault(key, value) != value:
            raise UserError(f"the label {key} has two values", "keep one of them")
    if len(labels) > _MAX_LABELS:
        raise UserError(
            f"a token holds at most {_MAX_LABELS} labels", "add the rest with `kubectl label node`"
        )
    return labels


async def _revoke(api: Api, namespace: str, revoked_id: str) -> None:
    from cloudcore.trust.tokens import find_token, revoke_token

    record = await find_token(api, namespace, revoked_id)
    if record is None:
        raise UserError(
            f"there is no token {revoked_id} in {namespace}", "`cloudcore token list` shows the ids"
        )
    if not record.revoked:
        await revoke_token(api, namespace, revoked_id)
    print(f"token {revoked_id} is revoked; the devices that joined with it are not affected")


async def _list(api: Api, namespace: str, output: Output) -> None:
    from cloudcore.trust.tokens import list_tokens

    records = sorted(
        [record async for record in list_tokens(api, namespace)], key=lambda r: (r.expires, r.id)
    )
    entries = [_describe(record) for record in records]
    if output is Output.json:
        print(json.dumps({"tokens": entries}, indent=2))
        return
    if not entries:
        print(f"No tokens in {namespace}.", file=sys.stderr)
        return
    rows = [["ID", "STATE", "EXPIRES", "USES", "NODE", "LABELS", "RESTRICTIONS"], *map(_cells, entries)]
    print("\n".join(table_lines(rows)))


def _describe(record: TokenRecord) -> dict[str, Any]:
    ends = {"Revoked": record.revoked, "Expired": record.expired, "UsedUp": record.used_up}
    options = record.options
    return {
        "id": record.id,
        "state": next((state for state, reached in ends.items() if reached), "Valid"),
        "expires": f"{record.expires:%Y-%m-%dT%H:%M:%SZ}",
        "uses": options.uses,
        "used": None if options.uses is None else record.used_or_reserved,
        "node": options.node,
        "nodePrefix": options.node_prefix,
        "replace": options.replace,
        "labels": options.labels,
        "dedicated": options.dedicated,
        "noKubelet": options.no_kubelet,
    }


def _cells(entry: dict[str, Any]) -> list[str]:
    uses = "unlimited" if entry["uses"] is None else f"{entry['used']}/{entry['uses']}"
    names = f"{entry['nodePrefix']}*" if entry["nodePrefix"] else "<any>"
    node = (entry["node"] or names) + (" (replace)" if entry["replace"] else "")
    labels = ",".join(f"{key}={value}" for key, value in entry["labels"].items()) or "<none>"
    restrictions = ",".join(word for field, word in _RESTRICTIONS.items() if entry[field]) or "<none>"
    cells = (entry["id"], entry["state"], entry["expires"], uses, node, labels, restrictions)
    return [printable(cell, _MAX_CELL_LENGTH) for cell in cells]
