"""`edgecore run`, put together."""

import logging
from collections.abc import Sequence
from pathlib import Path

from bus.address import BrokerAddress, parse_broker
from bus.topics import Topics
from bus.uplink import Uplink
from edgecore.agent import Agent
from edgecore.identity import load_identity, lock_data_dir
from edgecore.images.choice import ImageOptions, choose_backend, find_runtime
from edgecore.images.prepull import PrePuller
from edgecore.localapi import serve_local_api
from edgecore.store import open_store

log = logging.getLogger(__name__)


async def run_edge(
    data_dir: Path, brokers: Sequence[BrokerAddress], listen: tuple[str, int], images: ImageOptions
) -> None:
    with lock_data_dir(data_dir):
        identity = load_identity(data_dir)
        if not images.cri_endpoint:
            log.info("container runtime: %s", find_runtime(data_dir))
        brokers = brokers or [parse_broker(url) for url in identity.brokers]
        with open_store(data_dir) as store:
            uplink = Uplink(identity.node, identity.credentials, brokers, Topics(identity.topic_prefix))
            agent = Agent(
                uplink, store, PrePuller(lambda: choose_backend(images), images.max_used_percent).workers()
            )
            async with serve_local_api(store, data_dir, listen, identity.node) as (host, port):
                log.info("node %s serves its local API on %s port %d", identity.node, host, port)
                await agent.run()
