"""`cloudcore image`."""

import asyncio
import re
from typing import Annotated
from urllib.parse import urlencode

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, Server, SystemNamespace
from kubetether.errors import UserError
from kubetether.output import Output, OutputFlag, discard_output

app = typer.Typer(help="Work out what an image would cost the nodes.", rich_markup_mode=None)


def _check_image(name: str) -> str:
    from proto.work.image_names import parse_reference

    if "://" in name:
        raise typer.BadParameter(f"{name!r} is a URL: write it as in a pod, such as ghcr.io/shop/till:2")
    try:
        return str(parse_reference(name))
    except ValueError as error:
        raise typer.BadParameter(f"{name!r} is not an image: {error}") from None


def _check_selector(text: str) -> str:
    from proto.selectors import Selector

    try:
        Selector.parse(text)
    except ValueError as error:
        raise typer.BadParameter(f"{error}; write it like region=north,tier!=test") from None
    return text


def _check_secrets(names: list[str] | None) -> list[str]:
    for name in names or ():
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*", name):
            raise typer.BadParameter(f"{name!r} is not NAMESPACE/NAME, such as shop/registry-login")
    return names or []


@app.command()
def cost(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="As a pod names it.", callback=_check_image)],
    selector: Annotated[
        str,
        typer.Option(
            "--selector",
            "-l",
            metavar="LABELS",
            help="A label selector for the nodes. Default: all edge nodes.",
            callback=_check_selector,
            show_default=False,
        ),
    ] = "",
    secrets: Annotated[
        list[str] | None,
        typer.Option(
            "--secret",
            metavar="NAMESPACE/NAME",
            help="A pull Secret for a private image. You need permission to get it. Repeat for several.",
            callback=_check_secrets,
        ),
    ] = None,
    output: OutputFlag = Output.table,
    server: Server = None,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Show the IP bytes that an image would take to each node, and whether it fits the disk and the budget.

    No image is sent. cloudcore makes the deltas, which may take minutes, and keeps them for the real transfer.
    You need permission to create ImagePrePullJobs.

    Exits with 3 if the image does not fit some node or cannot be sent to it, and otherwise with 4 if the cost is
    not known for some node.

    Example:
      cloudcore image cost ghcr.io/shop/till:2.1 -l region=north --secret shop/registry-login
    """
    from cloudcore.cli.views import image_cost
    from cloudcore.web.remote import find_cloud

    query = urlencode({"image": image, "selector": selector, "secret": secrets or []}, doseq=True)

    async def ask() -> list[image_cost.NodeCost]:
        cloud = await find_cloud(kubeconfig, system_namespace, server)
        return await image_cost.read_costs(cloud, f"/v1/image-cost?{query}")

    costs = asyncio.run(ask())
    if not costs and selector:
        raise UserError("no edge node matches the selector", "see `kubectl get nodes --show-labels`")
    if not costs:
        raise UserError("no edge node has joined", "`cloudcore token` creates a join token")
    image_cost.raise_common_failure(image, costs, has_secret=bool(secrets))
    try:
        lines = [image_cost.as_json(image, costs)] if output is Output.json else image_cost.table(costs)
        print("\n".join(lines), flush=True)
    except BrokenPipeError:
        discard_output()
    raise typer.Exit(image_cost.exit_code(costs))
