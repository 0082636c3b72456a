"""The options of `cloudcore run`, parsed."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from bus.access import BrokerAccess
from bus.address import BrokerAddress
from bus.topics import Topics
from proto.work.image_names import ImageReference


class Signer(NamedTuple):
    name: str
    self_approve: bool = False


class KubeletPort(NamedTuple):
    listen: tuple[str, int]
    address: str | None = None  # that Nodes name, if it is not the port's own
    signer: Signer | None = None


class ImageSettings(NamedTuple):
    registries: Mapping[str, str] = {}  # the scheme of each HOST[:PORT]
    cache_folder: Path = Path()
    cache_bytes: int = 0
    ca: bytes = b""
    proxy: str | None = None


class Settings(NamedTuple):
    kubeconfig: Path | None
    namespace: str
    listen: tuple[str, int]
    hosts: list[str]
    urls: list[str]
    brokers: list[BrokerAddress]
    advertised: list[BrokerAddress]
    topics: Topics
    broker_access: BrokerAccess
    certificate_lifetime: timedelta
    watch_namespaces: frozenset[str] = frozenset()  # empty for all
    max_publish_rate: int | None = None
    kubelet_port: KubeletPort | None = None
    kubelet_idle_timeout: timedelta = timedelta(minutes=30)
    pod_api: bool = True
    images: ImageSettings = ImageSettings()
    sandbox_images: tuple[ImageReference, ...] = ()
