"""`edgecore join`."""

import asyncio
from typing import Annotated

import typer

from edgecore.cli.options import DEFAULT_DATA_DIR, DataDir


def join(
    url: Annotated[str, typer.Argument(metavar="URL", help="cloudcore's address, as https://HOST:PORT.")],
    token: Annotated[str, typer.Option("--token", metavar="TOKEN", help="What `cloudcore token` printed.")],
    node: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The Node's name. Without it: the one it last joined as, else the lower-cased hostname.",
        ),
    ] = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Enrol this device as a Node. Safe to repeat.

    Example:
      edgecore join https://cloud.example.com:8443 --token "$TOKEN" --node till-1
    """
    from edgecore.enrol import enrol

    identity = asyncio.run(enrol(url, token, node, data_dir))
    print(f"joined as {identity.node}; the identity is in {data_dir}")
