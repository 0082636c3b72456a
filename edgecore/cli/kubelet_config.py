"""`edgecore kubelet-config`."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import typer

from edgecore.cli.options import (
    DEFAULT_DATA_DIR,
    ClusterDomain,
    DataDir,
    MirrorListen,
    PodAddress,
    ResolvConf,
)
from edgecore.system.pod_address import DEFAULT_CLUSTER_DOMAIN, parse_cluster_domain, parse_pod_address
from edgecore.system.resolv_conf import DEFAULT_RESOLV_CONF, Resolvers, real_resolvers
from kubetether.addresses import format_address
from kubetether.errors import UserError

log = logging.getLogger(__name__)


def kubelet_config(
    kube_proxy: Annotated[
        bool, typer.Option("--kube-proxy", help="Print kube-proxy's configuration instead.")
    ] = False,
    containerd: Annotated[
        bool,
        typer.Option(
            "--containerd", help="Print the hosts.toml with which containerd pulls through edgecore."
        ),
    ] = False,
    mirror_listen: MirrorListen = None,
    cri_endpoint: Annotated[
        str | None,
        typer.Option(
            "--cri-endpoint",
            metavar="SOCKET",
            help="The container runtime, as unix:///PATH. Default: the first usual socket that exists.",
        ),
    ] = None,
    pod_address: PodAddress = None,
    cluster_domain: ClusterDomain = DEFAULT_CLUSTER_DOMAIN,
    resolv_conf: ResolvConf = DEFAULT_RESOLV_CONF,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Print the configuration with which a stock kubelet runs this node's pods.

    Example:
      edgecore kubelet-config --pod-address 169.254.20.10 > /etc/kubernetes/kubelet.yaml
      edgecore kubelet-config --kube-proxy > /etc/kubernetes/kube-proxy.yaml
      edgecore kubelet-config --containerd > /etc/containerd/certs.d/_default/hosts.toml
    """
    from edgecore.identity.files import IDENTITY_FILE, load_stored_identity, unusable_folder_error
    from edgecore.images.choice import NO_RUNTIME, find_runtime, parse_endpoint
    from edgecore.kubelet.config import HostSettings, kubelet_configuration, proxy_configuration

    if kube_proxy and containerd:
        raise UserError("--kube-proxy and --containerd print different files", "give one at a time")
    address, domain = parse_pod_address(pod_address), parse_cluster_domain(cluster_domain)
    try:
        node = load_stored_identity(data_dir).node if (data_dir / IDENTITY_FILE).exists() else None
    except OSError as error:
        raise unusable_folder_error(data_dir, error) from None
    if containerd:
        from edgecore.images.mirror.hosts_file import hosts_file

        print(hosts_file(_mirror_address(mirror_listen, data_dir if node else None), data_dir), end="")
        return
    kubeconfig = data_dir.absolute() / "kubeconfig"
    if kube_proxy:
        print(proxy_configuration(kubeconfig, node), end="")
        return
    endpoint = parse_endpoint(cri_endpoint) if cri_endpoint else find_runtime(data_dir)
    if cri_endpoint and endpoint == NO_RUNTIME:
        raise UserError("a kubelet needs a container runtime", "give --cri-endpoint as unix:///PATH")
    runtime = None if endpoint == NO_RUNTIME else endpoint
    host = HostSettings(
        runtime, runtime and _cgroup_driver(runtime), _resolvers(resolv_conf), address, domain
    )
    print(kubelet_configuration(kubeconfig, node, host), end="")


def _mirror_address(listen: str | None, joined_data_dir: Path | None) -> str:
    """The flag's, or else the running edgecore's, or else the default."""
    from edgecore.diagnostics.status import query_status
    from edgecore.images.mirror.address import parse_mirror_listen

    host, port = parse_mirror_listen(listen)
    running = query_status(joined_data_dir) if joined_data_dir and not (listen and port) else None
    if running and running.mirror:
        return running.mirror
    if not port:
        raise UserError(
            "no running edgecore has picked a port for its mirror", "give --mirror-listen a fixed one"
        )
    if running:
        log.warning(
            "the running edgecore has no mirror: containerd can pull nothing until it gets --images-over-link"
        )
    return format_address(host, port)


def _cgroup_driver(endpoint: str) -> str | None:
    from bus.registry.errors import ImageError
    from edgecore.images.cgroup_driver import cgroup_driver

    try:
        return asyncio.run(cgroup_driver(endpoint))
    except ImageError as error:
        log.warning("cgroupDriver is left out: %s", error)
        return None


def _resolvers(path: Path) -> Resolvers:
    """A device that is offline may lack the usual file."""
    if path == DEFAULT_RESOLV_CONF and not path.exists():
        return Resolvers(path, [])
    return real_resolvers(path.absolute())
