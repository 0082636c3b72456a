"""`cloudcore run`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from bus.flags import (
    BrokerCa,
    BrokerCert,
    BrokerKey,
    BrokerPasswordFile,
    BrokerUsername,
    ProxyUrl,
    TopicPrefix,
)
from cloudcore.cli.options import DEFAULT_SYSTEM_NAMESPACE, Kubeconfig, SystemNamespace, WatchNamespaces
from kubetether.addresses import parse_host, parse_https_url, parse_ip, parse_listen
from kubetether.cli import serve
from kubetether.durations import parse_duration
from kubetether.errors import UserError

log = logging.getLogger(__name__)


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
    host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="An extra host name for the HTTPS certificate. Repeat for several."
        ),
    ] = None,
    advertise_broker: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="The broker's address for devices, where it differs from --broker."),
    ] = None,
    advertise_url: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="The URL at which `cloudcore logs` reaches --listen. Repeat for several."
        ),
    ] = None,
    kubelet_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where to answer the API server as the devices' kubelet, for kubectl. Default: off.",
        ),
    ] = None,
    kubelet_address: Annotated[
        str | None,
        typer.Option(
            metavar="IP",
            help="The address at which the API server reaches --kubelet-listen. Default: its own.",
        ),
    ] = None,
    kubelet_idle_timeout: Annotated[
        str,
        typer.Option(
            metavar="DURATION", help="An exec, attach or port-forward ends after it is silent this long."
        ),
    ] = "30m",
    kubelet_signer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Request that port's certificate from this signer, such as kubernetes.io/kubelet-serving.",
        ),
    ] = None,
    kubelet_self_approve: Annotated[
        bool, typer.Option("--kubelet-self-approve", help="Approve those requests, in place of a person.")
    ] = False,
    no_pod_api: Annotated[
        bool, typer.Option("--no-pod-api", help="Pass no request of a device's pods to the API server.")
    ] = False,
    image_registry: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="A registry to read for images over the link, such as https://ghcr.io. Repeat for several.",
        ),
    ] = None,
    image_registry_ca: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CA certificates to trust for registries, besides the system's."),
    ] = None,
    sandbox_image: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IMAGE", help="A runtime's sandbox image, which every node may fetch. Repeat for several."
        ),
    ] = None,
    cache_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Scratch space for layers and recipes. Default: ~/.cache/kubetether."
        ),
    ] = None,
    cache_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that this replica keeps in --cache-dir.")
    ] = "10GiB",
    broker_ca: BrokerCa = None,
    broker_username: BrokerUsername = None,
    broker_password_file: BrokerPasswordFile = None,
    broker_cert: BrokerCert = None,
    broker_key: BrokerKey = None,
    topic_prefix: TopicPrefix = None,
    proxy: ProxyUrl = None,
    max_publish_rate: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1_000_000,
            metavar="N",
            help="The most messages that this replica publishes in a second. Default: no limit.",
        ),
    ] = None,
    certificate_lifetime: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="How long a node's certificate is valid. It is renewed after two thirds of that.",
        ),
    ] = "365d",
    watch_namespace: WatchNamespaces = None,
    kubeconfig: Kubeconfig = None,
    system_namespace: SystemNamespace = DEFAULT_SYSTEM_NAMESPACE,
) -> None:
    """Watch the cluster, and keep every edge node in sync with it.

    Example:
      cloudcore run --broker mqtt://broker.example.com --listen 0.0.0.0:8443
    """
    from bus.access import broker_access
    from bus.address import parse_broker
    from bus.topics import parse_topics
    from cloudcore.images.flags import parse_image_settings, parse_sandbox_image
    from cloudcore.settings import KubeletPort, Settings
    from cloudcore.trust.signed_certificate import parse_signer

    kubelet_port, signer = None, parse_signer(kubelet_signer, self_approve=kubelet_self_approve)
    if kubelet_listen:
        address = parse_ip(kubelet_address, "--kubelet-address") if kubelet_address else None
        kubelet_port = KubeletPort(
            parse_listen(kubelet_listen, "--kubelet-listen", "0.0.0.0:10250"), address, signer
        )
    elif kubelet_address or signer:
        flag = "--kubelet-address" if kubelet_address else "--kubelet-signer"
        raise UserError(f"{flag} does nothing by itself", "add --kubelet-listen HOST:PORT")
    settings = Settings(
        kubeconfig=kubeconfig,
        namespace=system_namespace,
        listen=parse_listen(listen),
        hosts=[parse_host(name, "--host") for name in host or ()],
        urls=[parse_https_url(url, "--advertise-url") for url in advertise_url or ()],
        brokers=[parse_broker(url) for url in broker],
        advertised=[parse_broker(url) for url in advertise_broker or broker],
        topics=parse_topics(topic_prefix),
        broker_access=broker_access(
            "cloudcore", broker_ca, broker_username, broker_password_file, broker_cert, broker_key, proxy
        ),
        certificate_lifetime=parse_duration(certificate_lifetime, "--certificate-lifetime"),
        max_publish_rate=max_publish_rate,
        watch_namespaces=frozenset(watch_namespace or ()),
        kubelet_port=kubelet_port,
        kubelet_idle_timeout=parse_duration(kubelet_idle_timeout, "--kubelet-idle-timeout"),
        pod_api=not no_pod_api,
        images=parse_image_settings(image_registry or (), image_registry_ca, cache_dir, cache_size, proxy),
        sandbox_images=tuple(parse_sandbox_image(name) for name in sandbox_image or ()),
    )

    from cloudcore.daemon import run_cloud

    if settings.watch_namespaces:
        log.info("watching only these namespaces: %s", ", ".join(sorted(settings.watch_namespaces)))
    serve(run_cloud(settings))
