"""Which part of a cloudcore replica handles which change or message. `cloudcore.parts` builds them.

All parts are built and connected before any of them runs; `cloudcore.startup` has the order of starting.
No part subscribes itself to another. The handlers of one change may run in any order, and one that raises is
logged and affects no other. Where an order matters, the first step notifies the second.
"""

from functools import partial

from cloudcore.kube.api import Api
from cloudcore.parts import Parts
from cloudcore.settings import Settings
from cloudcore.trust.certificates import Authority
from proto.capabilities import Capability
from proto.messages import (
    STREAM_TYPES,
    Ack,
    Branches,
    Close,
    Health,
    ObjectStatus,
    Report,
    Request,
    Status,
    Summary,
)


class Replica(Parts):
    def __init__(self, api: Api, settings: Settings, authority: Authority) -> None:
        super().__init__(api, settings, authority)
        self._route_messages()
        self._connect_desired_state()
        self._connect_services()
        self._connect_templates()
        self._connect_rollouts()
        self._connect_needed_images()
        self._connect_device_status()
        self._connect_nodes()
        self._connect_budgets()
        self._connect_replicas()

    def _route_messages(self) -> None:
        """The handler of each message type that a node sends."""
        route = self.router.route
        route(Summary, self.hub.on_summary)
        route(Branches, self.hub.on_branches)
        route(Ack, self.hub.on_ack)
        route(Health, self.hub.on_health)
        route(Close, self.peers.on_close)
        route(Report, self._on_report)
        route(Status, self.kubelet_status.on_status)
        route(ObjectStatus, self.device_status.on_status)
        route(Request, self.calls.on_request)
        for message_type in STREAM_TYPES:
            route(message_type, self.streams.on_message)

    def _on_report(self, node: str, report: Report) -> None:
        self.direct_pulls.on_report(node, report)  # first, while the work item cannot have ended
        self.follower.on_report(node, report)  # the leader has a FollowerState too, for its own nodes

    def _connect_desired_state(self) -> None:
        """From the watches to the hub."""
        self.sources.lookup_changed.add(
            self.policies.on_lookup, self.object_sync_index.on_lookup, self.pods.on_lookup
        )
        self.sources.is_selected = self.policies.selects
        self.sources.labels_changed.add(self.policies.on_labels, self.retention.on_labels)
        self.sources.item_changed.add(self.policies.on_item, self.pods.on_item)
        self.object_sync_index.changed.add(self.object_syncs.on_entry)
        self.object_sync_index.shards_loaded.add(self.object_syncs.on_shards)
        self.pods.pod_changed.add(self.tolerations.on_pod)

        self.desired.retainers += [
            self.sources.retains,
            self.object_sync_index.retains,
            self.retention.retains,
            self.account_rights.retains,
            self.policies.retains,
        ]
        self.desired.is_unwatched = self.sources.is_unwatched
        self.desired.is_sent_no_logins = partial(self.devices.has_capability, Capability.IMAGES_OVER_LINK)
        self.desired.assignment_changed.add(self.sources.on_assignment)
        self.desired.retention_changed.add(self.changes.on_retention)
        self.desired.keys_changed.add(self.changes.on_keys)
        self.desired.kinds_changed.add(
            self.hub.on_kinds, self.object_syncs.on_kinds, self.vitals.on_kinds, self.kubelet_status.on_kinds
        )
        self.changes.applied.add(
            self.hub.on_keys, self.object_syncs.on_keys, self.policy_status.mark_node, self.vitals.on_keys
        )
        self.changes.failed.add(self.hub.on_sync_failed)

    def _connect_services(self) -> None:
        services = self.services
        self.nodes.changed.add(services.on_node)
        self.sources.lookup_changed.add(services.on_lookup)
        self.sources.item_changed.add(services.on_item)
        self.pods.pod_changed.add(services.on_pod)
        self.pods.pod_released.add(services.on_pod_released)
        self.desired.coverage_changed.add(services.on_coverage)
        self.desired.kinds_changed.add(services.on_kinds)
        self.desired.retainers.append(services.retains)
        self.desired.stored_before = services.stored_before

    def _connect_templates(self) -> None:
        self.desired.values_changed.add(self.policy_status.on_values)
        self.desired.keys_changed.add(self.template_events.on_keys)
        self.desired.assignment_changed.add(self.template_events.on_item)
        self.sources.item_changed.add(self.template_events.on_item)
        self.served.changed.add(self.template_events.on_shards)

    def _connect_rollouts(self) -> None:
        staging, reports = self.staging, self.revision_reports
        self.sources.lookup_changed.add(staging.on_lookup)
        self.sources.item_changed.add(staging.on_item, self.pod_templates.on_item, self.rollouts.pods.on_item)
        self.desired.coverage_changed.add(staging.on_coverage)
        self.desired.kinds_changed.add(reports.on_kinds, self.rollouts.on_kinds)
        staging.changed.add(self.rollouts.on_rollout)
        staging.state_changed.add(self.pod_templates.on_state)
        staging.nodes_changed.add(reports.on_nodes)
        self.pods.revise = self.pod_templates.revise
        self.pod_templates.outdated.add(self.pods.on_item)
        for handlers in (self.devices.changed, self.devices.removed):
            handlers.add(reports.on_device)
        self.devices.stored.add(reports.on_device)
        self.changes.applied.add(reports.on_device)
        reports.changed.add(self.follower.on_device, self.policy_status.mark_node)
        self.follower.probe_requested.add(self.hub.probe, reports.on_probe)
        self.follower.revisions_of = reports.reports_of

    def _connect_needed_images(self) -> None:
        needed = self.needed_images
        self.staging.state_changed.add(needed.on_change)
        self.pause.changed.add(needed.on_change)
        self.nodes.changed.add(needed.on_node)
        self.devices.changed.add(needed.on_device)
        self.devices.removed.add(needed.forget)

    def _connect_device_status(self) -> None:
        self.status_owners.owned_item_changed.add(self.device_status.on_owned_item)
        self.status_owners.refusals_changed.add(self.policy_status.mark_node)
        self.status_owners.disputes_changed.add(self.policy_status.mark_policies)
        self.status_rights.changed.add(self.policy_status.mark_policies)
        self.devices.changed.add(self.device_status.on_device)
        self.devices.removed.add(self.device_status.on_device)

    def _connect_nodes(self) -> None:
        """From the Nodes and their devices to the controllers."""
        self.nodes.changed.add(
            self.peers.on_node,
            self.handshakes.on_node,
            self.calls.on_node,
            self.sources.on_node,
            self.policies.on_node,
            self.object_sync_index.on_node,
            self.pods.on_node,
            self.impersonation_role.on_node,
            self.vitals.on_node,
            self.node_leases.on_node,
            self.node_status.on_node,
            self.node_endpoints.on_node,
            *(controller.on_node for controller in self.work_controllers),
            self.apps.on_node,
        )
        self.devices.changed.add(
            self.policy_status.mark_node,
            self.vitals.on_device,
            self.node_status.on_device,
            self.follower.on_device,
        )
        self.devices.removed.add(
            self.vitals.forget, self.follower.on_device, self.pod_api.forget, self.images.forget
        )
        self.devices.removed.add(
            self.kubelet_status.forget, self.kubelet_events.forget, self.pod_tokens.forget, self.usage.forget
        )
        self.devices.stored.add(
            self.object_syncs.on_stored,
            self.policy_status.mark_node,
            self.vitals.on_stored,
            self.node_status.on_stored,
        )
        self.devices.acked.add(self.vitals.on_ack)
        self.devices.failed.add(self.vitals.on_error)
        self.vitals.changed.add(self.node_leases.on_vitals)

    def _connect_budgets(self) -> None:
        budgets, writer = self.budgets, self.budget_writer
        self.nodes.changed.add(budgets.on_node, writer.on_node)
        self.node_leases.restored.add(budgets.on_restored, writer.check, self.direct_pulls.check)
        self.node_leases.forgotten.add(budgets.forget, self.direct_pulls.forget)
        self.devices.stored.add(self.direct_pulls.check)
        self.desired.kinds_changed.add(self.direct_pulls.on_kinds)
        self.devices.changed.add(writer.check)
        budgets.changed.add(writer.check)
        self.vitals.waiting_bytes_of = budgets.waiting_bytes

    def _connect_replicas(self) -> None:
        """From the shards, the pause, the CA and the other replicas."""
        self.served.expected_changed.add(self.desired.index_shards, self.object_sync_index.on_expected_shards)
        self.served.changed.add(
            self.hub.on_shards,
            self.object_syncs.on_shards,
            self.object_sync_index.on_shards,
            self.policy_status.on_shards,
            self.tolerations.on_shards,
            self.withheld_pods.on_shards,
            self.node_leases.on_shards,
            self.node_status.on_shards,
            self.node_endpoints.on_shards,
            self.follower.on_shards,
        )
        self.pause.changed.add(
            self.hub.on_pause,
            self.object_syncs.on_pause,
            self.retention.on_pause,
            self.vitals.on_pause,
            *(controller.on_pause for controller in self.work_controllers),
            self.apps.pulls.on_pause,
        )
        self.keyring.changed.add(
            self.hub.on_authority,
            self.handshakes.on_authority,
            self.auth.load_authorities,
            self.address.on_authority,
        )

        self.planned_work.keys_changed.add(self.leader.on_keys)
        self.planned_work.kinds_changed.add(self.leader.on_kinds)
        self.presence.changed.add(
            *(controller.on_device for controller in self.work_controllers), self.apps.pulls.on_device
        )
        self.presence.reported.add(*(controller.on_report for controller in self.work_controllers))
        self.policy_counts.own_changed.add(self.follower.on_counts)
        self.policy_counts.received.add(self.policy_status.on_counts)
        self.policy_counts.follower_lost.add(self.policy_status.mark_policies)
