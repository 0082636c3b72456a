"""The parts of edgecore, and which part handles which message or change.

`Agent` has the parts that every node needs: sync, work and health. The benchmark's simulated nodes are just
that, with a store in memory. `Edgecore` adds the rest of `edgecore run`, and has the table of message handlers.

All parts are built and connected before any of them runs, and no part subscribes itself to another. The handlers
of one change may run in any order, and one that raises is logged and affects no other. Where an order matters,
the first step notifies the second.
"""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from bus.address import parse_broker
from bus.topics import Topics
from bus.uplink import Uplink
from edgecore.agent.calls import CloudCaller
from edgecore.agent.certificate_rotation import CertificateRotator
from edgecore.agent.health import HealthReporter
from edgecore.agent.session_log import SessionLogger
from edgecore.agent.streams import CloudStreams
from edgecore.agent.sync import FilePurge, StoreSyncer
from edgecore.agent.work import Worker, WorkRunner, no_work
from edgecore.cleanup.purge import DataFolderPurge
from edgecore.devicestatus.sender import DeviceStatusSender
from edgecore.devicestatus.writes import DeviceStatusHandler
from edgecore.diagnostics.routes import diagnostic_routes
from edgecore.diagnostics.session_history import SessionHistory
from edgecore.identity.files import Identity
from edgecore.images.choice import NO_RUNTIME, choose_backend
from edgecore.images.pins.keeper import PinKeeper
from edgecore.images.prepull import PrePuller
from edgecore.kubelet.client import KubeletClient
from edgecore.kubelet.events import EventForwarder
from edgecore.kubelet.first_report import FirstReport
from edgecore.kubelet.in_memory_objects import in_memory_routes
from edgecore.kubelet.liveness import KubeletLiveness
from edgecore.kubelet.logs import PodLogServer
from edgecore.kubelet.peer_probes import PeerProber
from edgecore.kubelet.proxy import KubeletProxy
from edgecore.kubelet.read_guard import KubeletReadGuard
from edgecore.kubelet.services import ServiceCorrector
from edgecore.kubelet.status_sender import StatusSender
from edgecore.kubelet.status_writes import StatusWriteHandler
from edgecore.kubelet.tokens import TokenManager
from edgecore.kubelet.usage import UsageServer
from edgecore.kubelet.volume_refresh import VolumeRefresher
from edgecore.localapi.refusals import Refusals
from edgecore.localapi.writes import WriteRoutes
from edgecore.metrics import SESSIONS
from edgecore.podapi.authentication import PodAuthenticator
from edgecore.podapi.limits import AccountLimits
from edgecore.podapi.local import LocalPodApi
from edgecore.podapi.pass_through import PassThrough
from edgecore.podapi.server import PodApi
from edgecore.settings import Settings
from edgecore.store import Store
from edgecore.store.interface import Storage
from edgecore.store.transfer_files import TransferFiles
from edgecore.tasks.worker import task_workers
from proto.messages import STREAM_TYPES, Batch, Inspect, OpenLog, Renewal, Reply, StatusAnswer
from proto.streams.kubelet import KUBELET_SERVICE
from proto.streams.logs import LOGS_SERVICE
from proto.streams.usage import USAGE_SERVICE
from proto.sync.status_overlay import PODS_COMPLETE
from proto.work.needed_images import NEEDED_IMAGES
from proto.work.rights import RIGHTS_KIND

if TYPE_CHECKING:
    from edgecore.images.link.images import LinkImages
    from edgecore.images.mirror.mirror import ImageMirror

_CHECK_SECONDS = 2.0


class Agent:
    def __init__(
        self,
        uplink: Uplink,
        store: Storage,
        transfers: TransferFiles,
        workers: Mapping[str, Worker],
        purge: FilePurge | None = None,
    ) -> None:
        self.uplink = uplink
        self.work = WorkRunner(uplink, store, workers)
        self.syncer = StoreSyncer(uplink, store, transfers, self.work, purge)
        self.health = HealthReporter(uplink)
        self.session_log = SessionLogger(uplink)
        self._connect_session()
        self._connect_store(store)
        SESSIONS.set_function(lambda: uplink.session is not None)

    def _connect_session(self) -> None:
        self.uplink.session_opened.add(
            self.syncer.on_session_opened,
            self.work.on_session_opened,
            self.health.on_session_opened,
            self.session_log.on_session_opened,
        )
        self.uplink.session_ended.add(self.syncer.on_session_ended, self.session_log.on_session_ended)
        self.syncer.purge_started.add(self.session_log.on_purge_started)
        self.health.outboxes.append(self.work.waiting)

    def _connect_store(self, store: Storage) -> None:
        store.found_corrupt.add(self.syncer.on_store_corrupt)
        store.object_withheld.add(self.syncer.on_object_withheld)
        self.syncer.work_changed.add(self.work.request_reconcile)
        self.syncer.store_error_changed.add(self.health.on_store_error)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.uplink.run(), name="uplink")
            tasks.create_task(self.syncer.run(), name="sync")
            tasks.create_task(self._check_periodically(), name="checks")
            tasks.create_task(self.work.run(), name="work")

    async def _check_periodically(self) -> None:
        """One timer serves both checks, so that an idle node wakes less often."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self.health.check()
            self.syncer.check_store()


class Edgecore:
    def __init__(self, settings: Settings, identity: Identity, store: Store) -> None:
        node, data_dir = identity.node, settings.data_dir
        brokers = settings.brokers or [parse_broker(url) for url in identity.brokers]
        topics = settings.topics or Topics(identity.topic_prefix)
        uplink = self.uplink = Uplink(
            node,
            identity.credentials,
            brokers,
            topics,
            settings.broker_access,
            settings.heartbeat_seconds,
            metered=settings.metered,
            images_over_link=settings.images.over_link,
        )
        self.caller = CloudCaller(uplink)
        self.certificates = CertificateRotator(uplink, data_dir, settings.join_url, settings.proxy)
        self.session_history = SessionHistory()

        self.liveness = KubeletLiveness(store)
        self.first_report = FirstReport(store, node)
        sender = self.status_sender = StatusSender(uplink, store, self.liveness)
        self.peer_prober = PeerProber(lambda: uplink.session is not None)
        self.endpoints = ServiceCorrector(store, node, self.peer_prober, self.first_report.has_arrived)
        self.tokens = TokenManager(uplink, self.caller, store, data_dir, node)
        self.events = EventForwarder(uplink, self.caller, store)
        self.volumes = VolumeRefresher(store)
        self.pod_logs = PodLogServer(store, node, settings.pod_logs_dir)
        self.kubelet = KubeletClient(store, node, data_dir)
        services = {
            LOGS_SERVICE: self.pod_logs.service,
            KUBELET_SERVICE: KubeletProxy(self.kubelet).service,
            USAGE_SERVICE: UsageServer(self.kubelet).service,
        }
        self.streams = CloudStreams(uplink, services)
        link = self.link_images = _link_images(settings, self.streams)
        if link:
            services.update(link.services)
        self.mirror = _mirror(settings, link)
        self.device_status_sender = DeviceStatusSender(uplink, store)
        self.device_status = DeviceStatusHandler(store, node, self.device_status_sender)
        self.local_pod_api = LocalPodApi(store, self.device_status.routes())
        self.pod_api = PodApi(
            store,
            PodAuthenticator(store, self.tokens, node),
            PassThrough(self.streams, AccountLimits(settings.pod_api_bytes_per_hour)),
            self.local_pod_api,
        )

        self.pins = PinKeeper(settings.images, store, uplink, self.caller, link)
        purge = DataFolderPurge(data_dir, store, self.tokens.forget, *([link.stop_pulls] if link else []))
        agent = self.agent = Agent(
            uplink, store, TransferFiles(data_dir), _workers(settings, store, node, link, self.pins), purge
        )

        # What the local API serves besides reads of the store.
        statuses = StatusWriteHandler(
            store, node, self.liveness, sender.enqueue, sender.cloud_takes_edits, sender.sent_values
        )
        self.read_guard = KubeletReadGuard(
            store, node, self.liveness, self.first_report, statuses.mark_starting
        ).check
        self.write_routes: WriteRoutes = {
            **self.device_status.routes(),
            **statuses.routes(),
            **in_memory_routes(node, self.liveness),
            **self.tokens.routes(),
            **self.events.routes(),
        }
        self.refusals = Refusals(node)
        self.extra_routes = diagnostic_routes(
            settings,
            node,
            brokers,
            uplink=uplink,
            caller=self.caller,
            history=self.session_history,
            store=store,
            syncer=agent.syncer,
            work=agent.work,
            health=agent.health,
            kubelet=self.liveness,
            kubelet_client=self.kubelet,
            refusals=self.refusals,
            refused_statuses=self.device_status_sender.refusals,
            mirror=self.mirror,
        )

        self._route_messages()
        self._connect_session()
        self._connect_kubelet(store)
        self._connect_device_status(store)

    def _route_messages(self) -> None:
        """The handler of each message type that cloudcore sends."""
        route = self.uplink.router.route
        route(Inspect, self.agent.syncer.on_sync_message)
        route(Batch, self.agent.syncer.on_sync_message)
        route(Renewal, self.certificates.on_renewal)
        route(Reply, self.caller.on_reply)
        route(StatusAnswer, self.device_status_sender.on_answer)
        route(OpenLog, self.streams.on_message)
        for message_type in STREAM_TYPES:
            route(message_type, self.streams.on_message)

    def _connect_session(self) -> None:
        self.uplink.session_opened.add(
            self.caller.on_session_changed,
            self.certificates.on_session_opened,
            self.session_history.on_session_opened,
            self.status_sender.on_session_opened,
            self.tokens.on_session_opened,
            self.pins.on_session_opened,
            self.streams.on_session_changed,
        )
        self.uplink.session_ended.add(
            self.caller.on_session_changed,
            self.certificates.on_session_ended,
            self.session_history.on_session_ended,
            self.tokens.on_session_ended,
            self.streams.on_session_changed,
        )
        if self.link_images:
            self.uplink.session_opened.add(self.link_images.on_session_changed)
            self.uplink.session_ended.add(self.link_images.on_session_changed)
        self.uplink.link.on_certificate_refused = self.certificates.on_certificate_refused
        self.agent.health.outboxes += [self.status_sender.waiting, self.events.waiting]

    def _connect_device_status(self, store: Store) -> None:
        sender = self.device_status_sender
        store.changed.add(sender.on_store_changed)
        self.uplink.session_opened.add(sender.on_session_opened)
        self.agent.health.outboxes.append(sender.waiting)

    def _connect_kubelet(self, store: Store) -> None:
        store.changed.add(
            self.status_sender.on_store_changed, self.endpoints.on_store_changed, self.tokens.on_store_changed
        )
        store.changed.add(self.events.on_store_changed, self.pod_api.certificate.on_store_changed)
        store.changed.add(self.local_pod_api.on_store_changed)
        self.liveness.changed.add(self.status_sender.on_kubelet, self.agent.health.on_kubelet)
        store.changed.add(self.first_report.on_store_changed)
        self.first_report.arrived.add(self.agent.health.on_first_report, self.status_sender.on_first_report)
        for event in (self.peer_prober.changed, store.object_withheld, store.found_corrupt):
            event.add(self.endpoints.correct_all)
        self.agent.health.kubelet_is_starting = self.first_report.must_precede_pods

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.streams.run(), name="streams")
            tasks.create_task(self.agent.run(), name="agent")
            tasks.create_task(self.certificates.run(), name="certificates")
            tasks.create_task(self.liveness.run(), name="kubelet-liveness")
            tasks.create_task(self.status_sender.run(), name="kubelet-status")
            tasks.create_task(self.device_status_sender.run(), name="device-status")
            tasks.create_task(self.endpoints.run(), name="endpoints")
            tasks.create_task(self.peer_prober.run(), name="peer-probes")
            tasks.create_task(self.tokens.run(), name="tokens")
            tasks.create_task(self.events.run(), name="events")
            tasks.create_task(self.volumes.run(), name="volumes")
            tasks.create_task(self.pins.run(), name="pins")
            if self.link_images:
                tasks.create_task(self.link_images.run(), name="bases")


def dns_server(settings: Settings, store: Store) -> AbstractAsyncContextManager[None]:
    if not settings.pod_address:
        return nullcontext()
    from edgecore.dns.server import serve_dns
    from edgecore.dns.services import ServiceIndex

    index = ServiceIndex(store)
    store.changed.add(index.on_store_changed)
    return serve_dns(index, settings.pod_address, settings.cluster_domain, settings.resolv_conf)


def _link_images(settings: Settings, streams: CloudStreams) -> "LinkImages | None":
    if not settings.images.over_link:
        return None
    from edgecore.images.link.images import LinkImages

    return LinkImages(settings.images, streams)


def _mirror(settings: Settings, link: "LinkImages | None") -> "ImageMirror | None":
    if link is None or settings.images.cri_endpoint == NO_RUNTIME:
        return None
    from edgecore.images.mirror.mirror import ImageMirror

    return ImageMirror(link, settings.images, settings.mirror_listen)


def _workers(
    settings: Settings, store: Store, node: str, link: "LinkImages | None", pins: PinKeeper
) -> dict[str, Worker]:
    """The worker of each kind of work item."""
    images = settings.images
    return {
        **PrePuller(lambda: choose_backend(images), images.max_used_percent, link, pins.on_present).workers(),
        **task_workers(settings.data_dir, store, node, settings.allow_tasks),
        PODS_COMPLETE.kind: no_work,
        RIGHTS_KIND: no_work,
        NEEDED_IMAGES.kind: no_work,
    }
