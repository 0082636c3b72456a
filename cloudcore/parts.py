"""Builds the parts of one cloudcore replica. `cloudcore.wiring` connects them."""

import socket
from functools import partial
from typing import Any

from aiohttp import web

from bus.router import Router
from cloudcore.controllers.apps.controller import AppController
from cloudcore.controllers.budgets import NodeBudgets
from cloudcore.controllers.budgets.writer import BudgetWriter
from cloudcore.controllers.devicestatus.writer import DeviceStatusWriter
from cloudcore.controllers.images.access import ImageAccess
from cloudcore.controllers.images.cost import CostEstimator
from cloudcore.controllers.images.service import ImageService
from cloudcore.controllers.jobs.controller import WorkController
from cloudcore.controllers.jobs.engine import JobEngine
from cloudcore.controllers.jobs.kind import JobKind
from cloudcore.controllers.machines.controller import MachineController
from cloudcore.controllers.neededimages.controller import NeededImagesController
from cloudcore.controllers.nodes.direct_pulls import DirectPulls
from cloudcore.controllers.nodes.endpoint import KubeletEndpointWriter
from cloudcore.controllers.nodes.lease_writer import NodeLeaseWriter
from cloudcore.controllers.nodes.status import NodeStatusWriter
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.controllers.nodes.vitals_tracker import VitalsTracker
from cloudcore.controllers.objectsync.controller import ObjectSyncReconciler
from cloudcore.controllers.objectsync.decision import ObjectSyncDecider
from cloudcore.controllers.objectsync.index import ObjectSyncIndex
from cloudcore.controllers.objectsync.pins import Pins
from cloudcore.controllers.pipelines.kind import PipelineKind
from cloudcore.controllers.pipelines.task_writer import TaskWriter
from cloudcore.controllers.pods.account_rights import AccountRightsController
from cloudcore.controllers.pods.api_proxy import PodApiProxy
from cloudcore.controllers.pods.dependencies import PodDependencies
from cloudcore.controllers.pods.events import KubeletEventWriter
from cloudcore.controllers.pods.eviction import TolerationWriter
from cloudcore.controllers.pods.impersonation_role import ImpersonationRole
from cloudcore.controllers.pods.ownership import Ownership
from cloudcore.controllers.pods.status_writer import KubeletStatusWriter
from cloudcore.controllers.pods.tokens import PodTokens
from cloudcore.controllers.pods.withheld import WithheldPods
from cloudcore.controllers.prepull.kind import PrePullKind
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.controller import RolloutController
from cloudcore.controllers.rollouts.pod_templates import PodTemplates
from cloudcore.controllers.rollouts.reports import RevisionReporter
from cloudcore.controllers.rollouts.staging import Staging
from cloudcore.controllers.services.controller import ServiceController
from cloudcore.controllers.syncpolicy.controller import PolicyController
from cloudcore.controllers.syncpolicy.owners import StatusOwners
from cloudcore.controllers.syncpolicy.retention import PolicyRetention
from cloudcore.controllers.syncpolicy.status import PolicyStatusWriter
from cloudcore.controllers.syncpolicy.status_rights import StatusRights
from cloudcore.controllers.templates.events import TemplateEvents
from cloudcore.controllers.unwatched.controller import UnwatchedController
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.state import DesiredState
from cloudcore.ha.election import LeaderElector
from cloudcore.ha.follower_state import FollowerState
from cloudcore.ha.leader_state import LeaderState
from cloudcore.ha.leases import Leases
from cloudcore.ha.members import MemberLease
from cloudcore.ha.pause_watcher import PauseWatcher
from cloudcore.ha.policy_counts import ReplicaCounts
from cloudcore.ha.presence import DevicePresence
from cloudcore.ha.replica_link import ReplicaLink
from cloudcore.ha.shards import ShardBalancer
from cloudcore.hub.calls import CallHandler, CallServer
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.handshakes import HandshakeLimiter
from cloudcore.hub.hub import Hub
from cloudcore.hub.pause import PauseState
from cloudcore.hub.peer_table import PeerTable
from cloudcore.hub.served_shards import ServedShards
from cloudcore.hub.streams import NodeStreams
from cloudcore.hub.traffic import TrafficMeter
from cloudcore.hub.transport import BrokerTransport
from cloudcore.images.planner import ImagePlanner
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.node_addresses import KubeletEndpoint
from cloudcore.settings import Settings
from cloudcore.trust.certificates import Authority
from cloudcore.trust.delegated_auth import DelegatedAuth
from cloudcore.trust.keyring import Keyring
from cloudcore.web.address import AddressPublisher
from cloudcore.web.dashboard.routes import Dashboard
from cloudcore.web.image_cost import ImageCostRoute
from cloudcore.web.join import join_routes
from cloudcore.web.kubelet.owners import NodeOwners
from cloudcore.web.kubelet.pages import HEALTH_PAGE, health_page
from cloudcore.web.kubelet.routes import KubeletRoutes
from cloudcore.web.kubelet.usage import USAGE_PAGE, UsagePage
from cloudcore.web.leader_images import LeaderImages, LeaderImagesRoute
from cloudcore.web.logs import LogRoute
from cloudcore.web.node_metrics import node_metrics_route
from proto.images.exchange import IMAGES_SERVICE
from proto.names import cloud_user
from proto.rpc import EVENTS_CALL, TOKEN_CALL
from proto.streams.api import API_SERVICE
from proto.work.needed_images import NEEDED_IMAGES_CALL


class Parts:
    def __init__(self, api: Api, settings: Settings, authority: Authority) -> None:
        self._build_state(api, settings, authority)
        # A replica that cannot be sure of its Lease writes nothing.
        self._build_shard_controllers(api.writing_while(self.member.lease_valid), settings.namespace)
        self._build_leader_controllers(api.writing_while(self.election.is_leader), settings.namespace)
        self._build_hub(api, settings)
        self._build_replication(api, settings.namespace)
        self._build_web(api, settings)

    def _build_state(self, api: Api, settings: Settings, authority: Authority) -> None:
        """What the other parts read."""
        namespace = settings.namespace
        hosts = ["localhost", "127.0.0.1", socket.gethostname(), settings.listen[0], *settings.hosts]
        if port := settings.kubelet_port:
            hosts.append(port.address or port.listen[0])
        self.keyring = Keyring(api, namespace, authority, cloud_user(0), hosts, settings.certificate_lifetime)
        self.auth = DelegatedAuth(api, self.keyring)
        self.leases = Leases(api, namespace)
        self.member = MemberLease(self.leases)
        self.election = LeaderElector(self.leases)
        self.desired = DesiredState(indexed_shards=frozenset())
        self.nodes = NodeCache(api, self.desired)
        self.devices = DeviceRegistry()
        self.served = ServedShards()
        self.changes = ChangeQueue(self.devices, self.served)
        self.pause = PauseState()
        self.traffic = TrafficMeter(self.desired.kinds)
        self.traffic_totals = TrafficTotals(self.traffic, self.devices)
        self.policy_counts = ReplicaCounts()
        self.kubelet_endpoint: KubeletEndpoint | None = None  # set once --kubelet-listen is bound

    def _build_shard_controllers(self, api: Api, namespace: str) -> None:
        """These run on every replica, and write only for the nodes that it serves."""
        desired, nodes, devices = self.desired, self.nodes, self.devices
        served, pause = self.served, self.pause
        events = self.events = EventRecorder(api)
        sources = self.sources = SourceManager(api, desired, namespace)

        self.retention = PolicyRetention(pause, desired, sources)
        owners, rights = self.status_owners, self.status_rights = StatusOwners(desired), StatusRights(api)
        self.policy_status = PolicyStatusWriter(
            desired, devices, served, self.changes, self.policy_counts, owners, rights, namespace
        )
        self.device_status = DeviceStatusWriter(
            api, devices, served, desired, self.changes, owners, rights, events
        )
        self.policies = PolicyController(
            api,
            nodes,
            desired,
            sources,
            self.policy_status,
            self.retention,
            owners,
            rights,
            events,
            namespace,
        )

        self.template_events = TemplateEvents(desired, nodes, served, events)

        pins = Pins(desired, sources, namespace)
        object_sync_index = self.object_sync_index = ObjectSyncIndex(api, nodes, pause, desired, pins, events)
        decider = ObjectSyncDecider(nodes, devices, pause, desired, object_sync_index)
        self.object_syncs = ObjectSyncReconciler(
            api, nodes, served, pause, desired, self.changes, object_sync_index, decider, events
        )

        self.vitals = VitalsTracker(nodes, devices, pause, self.traffic_totals, desired, served, self.changes)
        self.node_leases = NodeLeaseWriter(
            api.with_pool("node leases"), nodes, devices, served, self.vitals, self.traffic_totals
        )
        self.node_status = NodeStatusWriter(api, nodes, devices, served, self.node_leases)
        self.budgets = NodeBudgets(
            nodes, devices, self.traffic_totals, self.node_leases.is_restored, self.node_leases.is_unread
        )
        self.budget_writer = BudgetWriter(api, nodes, self.budgets, self.node_leases, self.traffic, events)
        self.direct_pulls = DirectPulls(desired, self.traffic_totals, self.node_leases)
        self.node_endpoints = KubeletEndpointWriter(api, nodes, served, lambda: self.kubelet_endpoint)

        self.impersonation_role = ImpersonationRole(api, nodes, devices, self.election.is_leader)
        api = api.granted_by(self.impersonation_role.grant)
        self.withheld_pods = WithheldPods(api, served, events)
        self.account_rights = AccountRightsController(api, desired, events)
        self.pods = PodDependencies(api, desired, sources, self.withheld_pods, self.account_rights, namespace)
        staging = self.staging = Staging(api, desired, sources, namespace)
        self.pod_templates = PodTemplates(staging, desired)
        self.revision_reports = RevisionReporter(staging, desired, devices, self.changes)
        self.services = ServiceController(desired, sources)
        self.tolerations = TolerationWriter(api, served, self.pods, events)
        ownership = self.ownership = Ownership(nodes, desired, self.pods)
        self.kubelet_status = KubeletStatusWriter(
            api, devices, served, ownership, events, lambda: self.kubelet_endpoint
        )
        self.kubelet_events = KubeletEventWriter(api, ownership)
        self.pod_tokens = PodTokens(api, ownership)

    def _build_leader_controllers(self, api: Api, namespace: str) -> None:
        """These run only on the leader. They put work in `planned_work`, which every replica copies."""
        self.leader_api = api
        nodes, pause = self.nodes, self.pause
        events = self.leader_events = EventRecorder(api)
        presence = self.presence = DevicePresence(nodes)
        work = self.planned_work = DesiredState()

        self.task_writer = TaskWriter(api, events)
        job_kinds: list[JobKind[Any, Any]] = [PrePullKind(api, namespace), PipelineKind(self.task_writer)]
        self.rollouts = RolloutController(
            RolloutContext(
                api, nodes, pause, presence, self.desired, self.sources, self.staging, work, events, namespace
            )
        )
        self.work_controllers: list[WorkController[Any]] = [
            *(JobEngine(kind, api, nodes, pause, presence, work, events, namespace) for kind in job_kinds),
            MachineController(api, nodes, pause, presence, work, events),
            self.rollouts,
        ]
        self.apps = AppController(api, nodes, pause, presence, events)
        self.unwatched = UnwatchedController(api, nodes, events)

    def _build_hub(self, api: Api, settings: Settings) -> None:
        nodes, devices, keyring = self.nodes, self.devices, self.keyring
        self.transport = BrokerTransport(nodes, self.traffic, keyring, settings, self.member.lease_valid)
        self.handshakes = HandshakeLimiter(nodes, keyring, self.transport.publish, self.transport.limiter)
        self.peers = PeerTable(nodes, devices, self.pause, keyring, self.traffic)
        self.router = Router[str]()
        self.hub = Hub(
            self.transport,
            self.handshakes,
            self.peers,
            self.router,
            nodes,
            devices,
            self.served,
            self.pause,
            self.desired,
            self.changes,
            keyring,
            self.node_status.renewals_are_late,
        )
        self.needed_images = NeededImagesController(
            api, nodes, devices, self.pause, self.desired, self.staging.cache, settings.sandbox_images
        )
        calls: dict[str, CallHandler] = {
            TOKEN_CALL: self.pod_tokens.answer,
            EVENTS_CALL: self.kubelet_events.answer,
            NEEDED_IMAGES_CALL: self.needed_images.answer,
        }
        self.calls = CallServer(self.devices, calls)
        self.pod_api = PodApiProxy(
            api,
            self.desired,
            self.ownership,
            self.status_owners.node_of,
            self.budgets,
            enabled=settings.pod_api,
        )
        planner = self.image_planner = ImagePlanner(settings.images, LeaderImages(self.election, keyring))
        self.image_access = ImageAccess(
            self.desired, nodes, self.ownership, settings.sandbox_images, planner.documents
        )
        self.images = ImageService(planner, self.image_access, self.budgets, self.pause)
        self.streams = NodeStreams(
            self.peers, {API_SERVICE: self.pod_api.service, IMAGES_SERVICE: self.images.service}
        )

    def _build_replication(self, api: Api, namespace: str) -> None:
        self.balancer = ShardBalancer(self.leases, self.member, self.served)
        self.pause_watcher = PauseWatcher(api, namespace, self.pause)
        self.follower = FollowerState(self.devices, self.served, self.desired, self.policy_counts)
        self.leader = LeaderState(self.presence, self.planned_work)
        self.replica_link = ReplicaLink(
            self.follower, self.policy_counts, self.auth, self.keyring, self.election, self.member.lease_valid
        )

    def _build_web(self, api: Api, settings: Settings) -> None:
        keyring, namespace = self.keyring, settings.namespace
        self.address = AddressPublisher(api, namespace, keyring)
        self.dashboard = Dashboard(api, self.nodes, self.desired, self.auth)
        brokers, prefix = [str(address) for address in settings.advertised], settings.topics.prefix
        app = self.app = web.Application()
        app.add_routes(
            join_routes(
                api,
                lambda: keyring.authority,
                namespace,
                brokers,
                prefix,
                cached_key=self.nodes.fingerprint_of,
            )
        )
        LogRoute(api, self.nodes, self.auth, keyring, self.balancer, self.streams).add_to(app)
        estimator = partial(CostEstimator, self.devices, self.streams, self.image_planner, self.budgets)
        jobs = PrePullKind(api, namespace)
        ImageCostRoute(self.nodes, self.auth, keyring, self.served, self.balancer, jobs, estimator).add_to(
            app
        )
        LeaderImagesRoute(self.image_planner, self.auth, self.election).add_to(app)
        self.kubelet_app = web.Application()
        owners = NodeOwners(self.nodes, self.devices, self.served, self.balancer, keyring)
        self.usage = UsagePage(self.devices, self.desired, self.ownership, self.streams)
        pages = {HEALTH_PAGE: health_page(self.devices), USAGE_PAGE: self.usage.page}
        idle_seconds = settings.kubelet_idle_timeout.total_seconds()
        kubelet = KubeletRoutes(api, self.nodes, self.auth, owners, self.streams, pages, idle_seconds)
        kubelet.add_to(self.kubelet_app, app)
        app.add_routes([node_metrics_route(self.auth, self.traffic_totals, self.nodes)])
        self.dashboard.add_to(app)
        self.replica_link.add_to(app)
