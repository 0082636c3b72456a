"""`cloudcore run`, put together.

A change flows one way: an informer puts it in `Wanted`, the hub's sessions carry it to the nodes that want
it, and `Fleet` passes what they ack back to the controllers.
"""

import asyncio
import logging
import socket
import time

from aiohttp import web

from cloudcore.hub.hub import Hub
from cloudcore.kube.api import Api, ApiError, connect
from cloudcore.kube.events import Events
from cloudcore.nodes.fleet import Fleet
from cloudcore.nodes.status import NodeStatus
from cloudcore.prepull.errand import PrePull
from cloudcore.rollout.engine import Engine
from cloudcore.settings import Settings
from cloudcore.sync.controller import SyncController
from cloudcore.sync.wanted import Wanted
from cloudcore.trust.authority import load_authority
from cloudcore.trust.certificates import Authority
from cloudcore.trust.keyring import Keyring
from cloudcore.web.join import join_routes
from cloudcore.web.server import health_routes, serve_https
from kubetether.backoff import Backoff
from kubetether.errors import UserError
from kubetether.logs import Fault
from proto.names import cloud_user

log = logging.getLogger(__name__)

_RBAC_SECONDS = 10  # a starting API server forbids everything until it has loaded its roles


async def run_cloud(settings: Settings) -> None:
    async with connect(settings.kubeconfig) as api:
        authority = await _await_authority(api, settings.namespace)
        hosts = ["localhost", "127.0.0.1", socket.gethostname(), settings.listen[0]]
        keyring = Keyring(
            api, settings.namespace, authority, cloud_user(0), hosts, settings.certificate_lifetime
        )
        wanted = Wanted()
        events = Events(api)
        fleet = Fleet(api, wanted)
        hub = Hub(fleet, wanted, keyring, settings)
        sync = SyncController(api, fleet, wanted, events, settings.namespace)
        status = NodeStatus(api, fleet)
        prepull = Engine(PrePull(api, settings.namespace), api, fleet, wanted, events, settings.namespace)
        caches = [fleet.informer.loaded, sync.loaded, prepull.loaded]

        def not_ready() -> str | None:
            return (
                hub.link.problem if all(cache.is_set() for cache in caches) else "the caches are not loaded"
            )

        app = web.Application()
        app.add_routes(health_routes(not_ready))
        advertised = [str(address) for address in settings.advertised]
        app.add_routes(
            join_routes(
                api,
                lambda: keyring.authority,
                settings.namespace,
                advertised,
                settings.topics.prefix,
                cached_key=fleet.key_of,
            )
        )
        async with (
            serve_https(app, settings.listen, keyring.https_credentials(), keyring.follow) as (host, port),
            asyncio.TaskGroup() as tasks,
        ):
            log.info("serving HTTPS on %s port %d", host, port)
            tasks.create_task(events.run(), name="events")
            tasks.create_task(keyring.run(), name="keyring")
            tasks.create_task(fleet.informer.run(), name="nodes")
            tasks.create_task(sync.run(), name="sync")
            tasks.create_task(prepull.run(), name="prepull")
            # A session that opened on half-loaded caches would be told to delete what it holds.
            for cache in caches:
                await cache.wait()
            tasks.create_task(hub.run(), name="hub")
            tasks.create_task(status.run(), name="node-status")


async def _await_authority(api: Api, namespace: str) -> Authority:
    """The API server may start after us."""
    backoff, fault = Backoff(0.2, 2.0), Fault(log)
    patient_until = time.monotonic() + _RBAC_SECONDS
    while True:
        try:
            await api.check()
            authority = await load_authority(api, namespace)
        except (ApiError, UserError) as error:
            cause = error.__cause__ if isinstance(error, UserError) else error
            if not isinstance(cause, ApiError):
                raise
            if cause is error and cause.transient:
                fault.report(f"waiting for the API server: {cause.message}")
                patient_until = time.monotonic() + _RBAC_SECONDS
            elif cause.status != 403 or time.monotonic() > patient_until:
                raise
            await asyncio.sleep(backoff.next())
        else:
            fault.clear("the API server answers")
            return authority
