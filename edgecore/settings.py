"""The settings of `edgecore run`, parsed from its flags."""

from pathlib import Path
from typing import NamedTuple

from bus.access import BrokerAccess
from bus.address import BrokerAddress
from bus.topics import Topics
from edgecore.images.choice import ImageOptions
from edgecore.images.mirror.address import DEFAULT_MIRROR_ADDRESS
from edgecore.system.pod_address import DEFAULT_CLUSTER_DOMAIN
from edgecore.system.resolv_conf import DEFAULT_RESOLV_CONF
from proto.limits import HEARTBEAT_SECONDS, POD_API_BYTES_PER_HOUR


class Settings(NamedTuple):
    data_dir: Path
    listen: tuple[str, int]
    join_url: str | None
    token_file: Path | None
    node: str | None
    brokers: list[BrokerAddress]  # these two override what was learned at join
    topics: Topics | None
    broker_access: BrokerAccess
    proxy: str | None
    images: ImageOptions
    pod_logs_dir: Path
    allow_tasks: bool
    remove_token_file: bool = False
    heartbeat_seconds: int = HEARTBEAT_SECONDS
    metered: bool = False
    pod_address: str | None = None
    pod_api_bytes_per_hour: int = POD_API_BYTES_PER_HOUR
    cluster_domain: str = DEFAULT_CLUSTER_DOMAIN
    resolv_conf: Path = DEFAULT_RESOLV_CONF
    mirror_listen: tuple[str, int] = DEFAULT_MIRROR_ADDRESS
