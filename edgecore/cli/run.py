"""`edgecore run`."""

from typing import Annotated

import typer

from edgecore.cli.options import (
    DEFAULT_DATA_DIR,
    CriEndpoint,
    DataDir,
    InsecureRegistry,
    MaxUsedPercent,
    PullRate,
)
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
    cri_endpoint: CriEndpoint = None,
    insecure_registry: InsecureRegistry = None,
    pull_rate: PullRate = None,
    max_used_percent: MaxUsedPercent = 80,
) -> None:
    """Keep this node's store in step, and serve it as a local Kubernetes API.

    Example:
      edgecore run --data-dir /var/lib/kubetether
      kubectl --kubeconfig /var/lib/kubetether/kubeconfig get configmaps -A
    """
    from bus.address import parse_broker
    from edgecore.images.choice import image_options

    brokers, address = [parse_broker(url) for url in broker or ()], parse_listen(listen)
    images = image_options(data_dir, cri_endpoint, insecure_registry, pull_rate, max_used_percent)

    from edgecore.daemon import run_edge

    serve(run_edge(data_dir, brokers, address, images))
