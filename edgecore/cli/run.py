"""`edgecore run`."""

from typing import Annotated

import typer

from edgecore.cli.options import DEFAULT_DATA_DIR, DataDir
from kubetether.addresses import parse_listen
from kubetether.cli import serve


def run(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    broker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="The broker, in place of the one learned at join. Repeat for several."
        ),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the local API listens. Port 0 picks a free one.")
    ] = "127.0.0.1:10550",
) -> None:
    """Keep this node's store in step, and serve it as a local Kubernetes API.

    Example:
      edgecore run --data-dir /var/lib/kubetether
      kubectl --kubeconfig /var/lib/kubetether/kubeconfig get configmaps -A
    """
    from bus.address import parse_broker

    brokers, address = [parse_broker(url) for url in broker or ()], parse_listen(listen)

    from edgecore.daemon import run_edge

    serve(run_edge(data_dir, brokers, address))
