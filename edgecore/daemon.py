"""`edgecore run`, put together."""

import asyncio
import logging

from bus.address import parse_broker
from bus.topics import Topics
from bus.uplink import Uplink
from edgecore.agent import Agent
from edgecore.credentials import CredentialKeeper
from edgecore.first_boot import ensure_joined
from edgecore.identity import load_identity, lock_data_dir
from edgecore.images.choice import choose_backend, find_runtime
from edgecore.images.prepull import PrePuller
from edgecore.localapi import serve_local_api
from edgecore.settings import Settings
from edgecore.store import open_store

log = logging.getLogger(__name__)


async def run_edge(settings: Settings) -> None:
    data_dir, images = settings.data_dir, settings.images
    if settings.join_url:
        await ensure_joined(settings.join_url, settings.token_file, settings.node, data_dir, settings.proxy)
    with lock_data_dir(data_dir):
        identity = load_identity(data_dir)
        brokers = settings.brokers or [parse_broker(url) for url in identity.brokers]
        topics = settings.topics or Topics(identity.topic_prefix)
        with open_store(data_dir) as store:
            uplink = Uplink(identity.node, identity.credentials, brokers, topics, settings.broker_access)
            keeper = CredentialKeeper(settings, uplink)
            puller = PrePuller(lambda: choose_backend(images), images.max_used_percent)
            agent = Agent(uplink, store, puller.workers())
            async with (
                serve_local_api(store, data_dir, settings.listen, identity.node) as (host, port),
                asyncio.TaskGroup() as tasks,
            ):
                log.info("node %s serves its local API on %s port %d", identity.node, host, port)
                if not images.cri_endpoint:
                    log.info("container runtime: %s", find_runtime(data_dir))
                tasks.create_task(agent.run(), name="agent")
                tasks.create_task(keeper.run(), name="credentials")
