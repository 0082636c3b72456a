"""The order in which a replica's parts start. `cloudcore.wiring` connects them."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from bus.tls import load_certificate
from cloudcore.garbage import manage_garbage
from cloudcore.ha.members import identity_at
from cloudcore.kube.api import Api
from cloudcore.kube.informer import Informer
from cloudcore.kube.node_addresses import KubeletEndpoint
from cloudcore.loop_monitor import monitor_loop
from cloudcore.settings import Settings
from cloudcore.trust.signed_certificate import SignedCertificate
from cloudcore.web.address import own_address, own_url
from cloudcore.web.server import health_routes, serve_https
from cloudcore.wiring import Replica
from kubetether.addresses import format_address
from kubetether.waiting import wait_at_most
from proto.names import cloud_user

log = logging.getLogger(__name__)

_OFF_THE_BROKER_SECONDS = 6.0  # another replica may have our client id by now, and we would disconnect it
_LIST_CHECK_SECONDS = 0.02
_FIRST_LISTS_SECONDS = 5
_RESYNC_SECONDS = 600


class Startup:
    def __init__(
        self,
        api: Api,
        settings: Settings,
        replica: Replica,
        signed_certificate: SignedCertificate | None = None,
    ) -> None:
        self._api = api
        self._settings = settings
        self._replica = replica
        self._signed_certificate = signed_certificate
        self._kubelet_tls: ssl.SSLContext | None = None
        # Policies, ObjectSyncs, rollouts and CRDs are listed, and every kind that they name is loaded or frozen.
        self._sync_loaded = asyncio.Event()
        self._starts_as_leader = False

    async def run(self) -> None:
        """Runs the replica until it is cancelled or loses a Lease."""
        replica, settings = self._replica, self._settings
        replica.app.add_routes(health_routes(self._why_not_ready))
        credentials = replica.keyring.https_credentials()
        async with (
            serve_https(replica.app, settings.listen, credentials, self._keep_tls_current) as (host, port),
            self._serve_kubelet_port(),
            asyncio.TaskGroup() as tasks,
        ):
            log.info("serving HTTPS on %s port %d", host, port)
            tasks.create_task(manage_garbage(), name="garbage")
            tasks.create_task(monitor_loop(), name="loop monitor")
            tasks.create_task(replica.image_planner.run(), name="image cache")
            tasks.create_task(replica.keyring.run(), name="keyring")
            tasks.create_task(replica.leases.informer.run(), name="leases")
            tasks.create_task(replica.auth.informer.run(), name="client CAs")
            tasks.create_task(replica.dashboard.run(), name="dashboard")
            tasks.create_task(replica.replica_link.follow(), name="replica link")
            identity = identity_at(host, port)
            tasks.create_task(replica.pause_watcher.run(identity), name="pause")
            url = await own_url(self._api, host, port)

            # No Lease is taken before it is known whether delivery is paused.
            await replica.pause_watcher.loaded.wait()
            number = await replica.member.acquire(identity, url)
            replica.keyring.rename(cloud_user(number))
            tasks.create_task(replica.member.keep_renewing(self._leave_broker), name="member lease")
            tasks.create_task(self._keep_kubelet_port_signed(number), name="kubelet certificate")
            urls = settings.urls or [
                url,
                *(f"https://{format_address(name, port)}" for name in settings.hosts),
            ]
            tasks.create_task(self._lead(identity, url, urls), name="leader")

            # A shard that is free before the caches are listed needs no second list.
            replica.balancer.observe()
            tasks.create_task(replica.nodes.informer.run(), name="nodes")
            await replica.election.decided.wait()
            self._starts_as_leader = not replica.election.is_follower
            tasks.create_task(replica.events.run(), name="events")
            tasks.create_task(replica.impersonation_role.run(), name="impersonation role")
            tasks.create_task(self.run_sync(), name="sync")
            tasks.create_task(replica.needed_images.run(), name="needed images")
            tasks.create_task(self._serve_nodes(), name="serving")
            await replica.balancer.run(self._relist_for_new_shards, replica.node_leases.save_released)

    @asynccontextmanager
    async def _serve_kubelet_port(self) -> AsyncIterator[None]:
        if (wanted := self._settings.kubelet_port) is None:
            yield
            return
        replica = self._replica
        credentials = replica.keyring.https_credentials()
        async with serve_https(
            replica.kubelet_app,
            wanted.listen,
            credentials,
            self._keep_kubelet_tls_current,
            "--kubelet-listen",
        ) as (host, port):
            replica.kubelet_endpoint = KubeletEndpoint(
                wanted.address or await own_address(self._api, host), port
            )
            log.info(
                "answering as the kubelet of edge nodes at %s", format_address(*replica.kubelet_endpoint)
            )
            yield

    async def run_sync(self) -> None:
        """Loads the policies and the ObjectSyncs into the desired state, and then keeps their status."""
        replica = self._replica
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(replica.sources.run(), name="sources")
            tasks.create_task(replica.changes.run(), name="changes")
            tasks.create_task(replica.account_rights.run(), name="account rights")
            tasks.create_task(replica.retention.run(), name="deleted policies")
            # Without these, every ObjectSync would seem to name a missing Node or an unknown kind.
            await replica.nodes.informer.loaded.wait()
            await replica.sources.kinds.crds_answered.wait()
            for informer in self._sync_informers():
                tasks.create_task(informer.run(), name=f"{informer.resource.kind} informer")
            tasks.create_task(replica.staging.manifests.run(), name="EdgeRollout informer")
            await _all_set(informer.loaded for informer in self._sync_informers())
            await replica.staging.manifests_answered.wait()
            # A frozen kind is safe, but each node would be told first of the freeze and then of its end.
            await wait_at_most(replica.sources.none_loading, _FIRST_LISTS_SECONDS)
            self._sync_loaded.set()
            replica.rollouts.assignments_loaded.set()
            tasks.create_task(replica.revision_reports.run(), name="revision reports")
            tasks.create_task(replica.object_syncs.run(), name="ObjectSyncs")
            tasks.create_task(replica.policy_status.run(), name="policy status")
            tasks.create_task(replica.status_rights.run(), name="status rights")
            tasks.create_task(replica.template_events.run(), name="template events")
            while True:
                await asyncio.sleep(_RESYNC_SECONDS)
                await self._resync()

    async def _resync(self) -> None:
        """Reconciles everything from the caches, in case a change was missed. It also renews lasting Events."""
        for policy in self._replica.policies.all():
            await self._replica.policies.resync(policy)
            await asyncio.sleep(0)
        await self._replica.object_syncs.replay()

    async def _serve_nodes(self) -> None:
        replica = self._replica
        # A session that opened on half-loaded caches would be told to delete what it holds.
        await _all_set(self._caches())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(replica.hub.run(), name="hub")
            tasks.create_task(replica.calls.run(), name="calls")
            tasks.create_task(replica.usage.run(), name="usage samples")
            tasks.create_task(replica.node_status.run(), name="node status")
            tasks.create_task(replica.budget_writer.run(), name="node budgets")
            tasks.create_task(replica.node_endpoints.run(), name="kubelet endpoints")
            tasks.create_task(replica.kubelet_status.run(), name="kubelet status")
            tasks.create_task(replica.device_status.run(), name="device status")
            tasks.create_task(replica.pods.run(), name="pod dependencies")
            tasks.create_task(replica.tolerations.run(), name="tolerations")
            tasks.create_task(replica.withheld_pods.run(), name="withheld pods")
            await replica.member.publish_readiness(lambda: replica.transport.link.problem is None)

    async def _lead(self, identity: str, url: str, urls: list[str]) -> None:
        replica = self._replica
        last_leader_gone_at = await replica.election.acquire(identity, url)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(replica.election.keep_renewing(), name="leader's lease")
            tasks.create_task(replica.address.run(urls), name="address")
            # A Node that the last leader knew, and that a stale cache lacks, would be failed out of its jobs.
            await _relist(
                last_leader_gone_at, lambda: (replica.nodes.informer, replica.pause_watcher.informer)
            )
            tasks.create_task(replica.leader_events.run(), name="leader's events")
            tasks.create_task(replica.task_writer.run(), name="tasks")
            for controller in replica.work_controllers:
                tasks.create_task(controller.run(), name="work controller")
            await _all_set([replica.nodes.informer.loaded, *self._work_caches()])
            tasks.create_task(replica.apps.run(), name="apps")
            tasks.create_task(replica.unwatched.run(), name="unwatched namespaces")
            tasks.create_task(replica.policy_status.lead(replica.leader_api), name="policy status writer")
            await replica.replica_link.lead(replica.leader)

    async def _relist_for_new_shards(self, released_at: float) -> None:
        """A cache that is older than the handover would undo what the shard's last replica has sent."""
        replica = self._replica
        await _all_set(self._caches())
        fixed: list[Informer[Any]] = [
            replica.nodes.informer,
            replica.pause_watcher.informer,
            *self._sync_informers(),
        ]
        rights = replica.account_rights
        others = replica.sources.informers, rights.informers, replica.staging.informers
        await _relist(released_at, lambda: (*fixed, *(one for some in others for one in some())))
        rights.catch_up()

    def _sync_informers(self) -> list[Informer[Any]]:
        replica = self._replica
        return [
            *replica.object_sync_index.informers,
            *replica.policies.informers,
            replica.staging.cache.informer,
        ]

    def _work_caches(self) -> list[asyncio.Event]:
        return [controller.loaded for controller in self._replica.work_controllers]

    def _caches(self) -> list[asyncio.Event]:
        """A replica that starts as the leader also waits for its jobs, so its nodes never see work frozen."""
        work = self._work_caches() if self._starts_as_leader else []
        return [self._replica.nodes.informer.loaded, self._sync_loaded, *work]

    def _why_not_ready(self) -> str | None:
        replica = self._replica
        loading = None if all(cache.is_set() for cache in self._caches()) else "the caches are not loaded"
        awaited = (replica.nodes.informer, *self._sync_informers(), *replica.staging.informers())
        if loading and (error := next(filter(None, (one.problem for one in awaited)), None)):
            loading += f": {error.message}"
        problems = replica.member.problem, replica.election.problem, loading, replica.transport.problem
        return next(filter(None, problems), replica.balancer.problem)

    def _keep_tls_current(self, context: ssl.SSLContext) -> None:
        self._replica.keyring.follow(context)
        self._replica.auth.follow(context)

    def _keep_kubelet_tls_current(self, context: ssl.SSLContext) -> None:
        self._kubelet_tls = context
        self._keep_tls_current(context)

    async def _keep_kubelet_port_signed(self, number: int) -> None:
        """The port has a certificate from our own CA until the signer's first one comes."""
        context, endpoint = self._kubelet_tls, self._replica.kubelet_endpoint
        if not (self._signed_certificate and context and endpoint):
            return

        def use(chain: bytes, key: bytes) -> None:
            self._replica.keyring.unfollow(context)
            load_certificate(context, chain, key)

        await self._signed_certificate.run(number, endpoint.address, use)

    def _leave_broker(self) -> None:
        self._replica.transport.link.suspend(_OFF_THE_BROKER_SECONDS)


async def _all_set(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        await event.wait()


async def _relist(since: float, informers: Callable[[], Iterable[Informer[Any]]]) -> None:
    """Returns once each informer has been listed after that monotonic time."""
    while stale := [informer for informer in informers() if informer.listed_at <= since]:
        for informer in stale:
            informer.list_again(since)
        await asyncio.sleep(_LIST_CHECK_SECONDS)
