"""`edgecore run`."""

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
from edgecore.cli.options import (
    DEFAULT_DATA_DIR,
    ClusterDomain,
    CriEndpoint,
    DataDir,
    Heartbeat,
    ImagesOverLink,
    InsecureRegistry,
    JoinUrl,
    MaxUsedPercent,
    MirrorListen,
    NodeName,
    PodAddress,
    PullRate,
    RemoveTokenFile,
    ResolvConf,
    TokenFile,
)
from edgecore.images.defaults import DEFAULT_BASE_LIMIT, DEFAULT_RELEASE_DAYS
from edgecore.system.pod_address import DEFAULT_CLUSTER_DOMAIN, parse_cluster_domain, parse_pod_address
from edgecore.system.resolv_conf import DEFAULT_RESOLV_CONF
from kubetether.addresses import parse_listen
from kubetether.cli import serve
from kubetether.sizes import parse_size
from proto.limits import HEARTBEAT_SECONDS, METERED_HEARTBEAT_SECONDS, POD_API_BYTES_PER_HOUR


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
    join: JoinUrl = None,
    token_file: TokenFile = None,
    remove_token_file: RemoveTokenFile = False,
    node: NodeName = None,
    broker_ca: BrokerCa = None,
    broker_username: BrokerUsername = None,
    broker_password_file: BrokerPasswordFile = None,
    broker_cert: BrokerCert = None,
    broker_key: BrokerKey = None,
    topic_prefix: TopicPrefix = None,
    proxy: ProxyUrl = None,
    cri_endpoint: CriEndpoint = None,
    insecure_registry: InsecureRegistry = None,
    pull_rate: PullRate = None,
    max_used_percent: MaxUsedPercent = 80,
    images_over_link: ImagesOverLink = False,
    mirror_listen: MirrorListen = None,
    image_base_limit: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="The disk for the layers that --images-over-link keeps for deltas."
        ),
    ] = DEFAULT_BASE_LIMIT,
    release_images_after: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="How long an image must go unneeded, in edgecore's running time, "
            "before its pin is released and its bases are dropped.",
        ),
    ] = f"{DEFAULT_RELEASE_DAYS}d",
    pod_logs_dir: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The kubelet's podLogsDir, for `cloudcore logs`.")
    ] = Path("/var/log/pods"),
    pod_address: PodAddress = None,
    pod_api_limit: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            help="The bytes that the pods of one service account may exchange with the API server in an hour.",
        ),
    ] = f"{POD_API_BYTES_PER_HOUR // 10**6}MB",
    cluster_domain: ClusterDomain = DEFAULT_CLUSTER_DOMAIN,
    resolv_conf: ResolvConf = DEFAULT_RESOLV_CONF,
    allow_tasks: Annotated[
        bool, typer.Option("--allow-tasks", help="Let Pipelines and EdgeMachines run commands as this user.")
    ] = False,
    metered: Annotated[
        bool,
        typer.Option(
            "--metered",
            help=f"For a link that is billed by the byte: a heartbeat every {METERED_HEARTBEAT_SECONDS} s. "
            "Changes still arrive at once, and a dead node is noticed later.",
        ),
    ] = False,
    heartbeat: Heartbeat = None,
) -> None:
    """Sync this node's objects from the cloud, and serve them as a local Kubernetes API.

    Example:
      edgecore run --data-dir /var/lib/kubetether
      edgecore run --join https://cloud.example.com:8443 --token-file /etc/kubetether/token
      kubectl --kubeconfig /var/lib/kubetether/kubeconfig get configmaps -A
    """
    from bus.access import broker_access
    from bus.address import parse_broker
    from bus.topics import parse_topics
    from edgecore.images.choice import image_options
    from edgecore.images.mirror.address import parse_mirror_listen
    from edgecore.settings import Settings

    settings = Settings(
        data_dir=data_dir,
        listen=parse_listen(listen),
        mirror_listen=parse_mirror_listen(mirror_listen, parse_listen(listen)[1]),
        join_url=join,
        token_file=token_file,
        remove_token_file=remove_token_file,
        node=node,
        brokers=[parse_broker(url) for url in broker or ()],
        topics=None if topic_prefix is None else parse_topics(topic_prefix),
        broker_access=broker_access(
            "edgecore", broker_ca, broker_username, broker_password_file, broker_cert, broker_key, proxy
        ),
        proxy=proxy,
        pod_logs_dir=pod_logs_dir,
        pod_address=parse_pod_address(pod_address),
        pod_api_bytes_per_hour=parse_size(pod_api_limit, "--pod-api-limit"),
        cluster_domain=parse_cluster_domain(cluster_domain),
        resolv_conf=resolv_conf,
        allow_tasks=allow_tasks,
        metered=metered,
        heartbeat_seconds=heartbeat or (METERED_HEARTBEAT_SECONDS if metered else HEARTBEAT_SECONDS),
        images=image_options(
            data_dir,
            cri_endpoint,
            insecure_registry,
            pull_rate,
            max_used_percent,
            proxy=proxy,
            over_link=images_over_link,
            base_limit=image_base_limit,
            release_after=release_images_after,
        ),
    )

    from edgecore.daemon import run_edge

    serve(run_edge(settings))
