"""`cloudcore run`."""

from typing import Annotated

import typer

from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace
from kubetether.addresses import parse_listen
from kubetether.cli import serve


def run(
    broker: Annotated[
        list[str],
        typer.Option(
            metavar="URL", help="The broker: mqtt://, mqtts://, ws:// or wss://. Repeat for several."
        ),
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve join, health and metrics over HTTPS.")
    ] = "0.0.0.0:8443",
    advertise_broker: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="The broker's address for devices, where it differs from --broker."),
    ] = None,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Watch the cluster, and keep every edge node in step with it.

    Example:
      cloudcore run --broker mqtt://broker.example.com --listen 0.0.0.0:8443
    """
    from bus.address import parse_broker
    from bus.topics import Topics
    from cloudcore.settings import Settings

    settings = Settings(
        kubeconfig=kubeconfig,
        namespace=system_namespace,
        listen=parse_listen(listen),
        brokers=[parse_broker(url) for url in broker],
        advertised=[parse_broker(url) for url in advertise_broker or broker],
        topics=Topics(),
    )

    from cloudcore.daemon import run_cloud

    serve(run_cloud(settings))
