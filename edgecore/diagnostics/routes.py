"""The running daemon's answers to `edgecore status` and `edgecore doctor`, on its local API."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from bus.address import BrokerAddress
from bus.uplink import Uplink
from edgecore.agent.calls import CloudCaller
from edgecore.agent.health import HealthReporter
from edgecore.agent.session_log import heartbeat_refusal
from edgecore.agent.sync import StoreSyncer
from edgecore.agent.work import WorkRunner
from edgecore.diagnostics.findings import (
    DOCTOR_PATH,
    MAX_PATIENCE_SECONDS,
    STATUS_PATH,
    CheckVerdict,
    DaemonStatus,
    Finding,
)
from edgecore.diagnostics.session_history import SessionHistory
from edgecore.kubelet.client import KubeletClient
from edgecore.kubelet.liveness import KubeletLiveness
from edgecore.localapi.errors import StatusError
from edgecore.localapi.refusals import Refusals
from edgecore.localapi.routes import ExtraRoute
from edgecore.settings import Settings
from edgecore.store import Store
from kubetether import __version__

if TYPE_CHECKING:
    from edgecore.images.mirror.mirror import ImageMirror

_MAX_WITHHELD_NAMED = 10


def diagnostic_routes(
    settings: Settings,
    node: str,
    brokers: Sequence[BrokerAddress],
    *,
    uplink: Uplink,
    caller: CloudCaller,
    history: SessionHistory,
    store: Store,
    syncer: StoreSyncer,
    work: WorkRunner,
    health: HealthReporter,
    kubelet: KubeletLiveness,
    kubelet_client: KubeletClient,
    refusals: Refusals,
    refused_statuses: Callable[[], list[str]],
    mirror: "ImageMirror | None" = None,
) -> dict[str, ExtraRoute]:
    doctor_lock = asyncio.Lock()

    async def status(_: Mapping[str, str]) -> DaemonStatus:
        now, link = time.monotonic(), uplink.link
        fault = str(history.refusal or link.problem or "cloudcore does not answer")
        return DaemonStatus(
            node=node,
            version=__version__,
            brokers=[str(address) for address in brokers],
            broker_connected=link.connected,
            session_seconds=int(now - history.opened_at) if uplink.session else None,
            fault=(link.problem or heartbeat_refusal(uplink)) if uplink.session else fault,
            last_fault=history.last_fault,
            last_fault_seconds=None if history.ended_at is None else int(now - history.ended_at),
            outbox_depth=health.outbox_depth(),
            running_work=work.running(),
            kubelet=kubelet.state or "",
            store_error=syncer.store_error,
            withheld=[str(key) for key in sorted(store.withheld)[:_MAX_WITHHELD_NAMED]],
            heartbeat_seconds=(uplink.session.terms if uplink.session else uplink.offer).heartbeat_seconds,
            refused_statuses=refused_statuses(),
            mirror=mirror.address if mirror else "",
            mirror_pulls=[str(name) for name in mirror.pulls.running()] if mirror else [],
        )

    async def doctor(query: Mapping[str, str]) -> list[Finding]:
        from edgecore.diagnostics.doctor import Doctor
        from edgecore.diagnostics.kubelet_checks import KubeletChecks
        from edgecore.diagnostics.link_checks import LinkChecks
        from edgecore.diagnostics.pod_api_checks import PodApiChecks

        patience = query.get("patience", "10")
        if patience not in map(str, range(1, MAX_PATIENCE_SECONDS + 1)):
            raise StatusError(400, f"patience must be from 1 to {MAX_PATIENCE_SECONDS} seconds")
        if doctor_lock.locked():
            raise StatusError(429, "another `edgecore doctor` is running")
        async with doctor_lock:
            checks = Doctor(settings, int(patience), syncer.store_error)
            kubelet_checks = KubeletChecks(
                kubelet, kubelet_client, refusals, settings.data_dir / "kubeconfig"
            )
            found = await checks.run_in_daemon(
                brokers,
                LinkChecks(uplink, caller, history),
                kubelet_checks,
                PodApiChecks(store, refusals, settings.pod_address),
            )
            if mirror:
                found.append(await checks.check_mirror(mirror.address))
        if refused := refused_statuses():
            detail = f"the cloud refused the status of {'; '.join(refused)}"
            remedy = "correct what the app writes, or see the conditions of the policy in the cloud"
            found.append(Finding("status", CheckVerdict.WARNING, detail, remedy))
        return found

    return {STATUS_PATH: status, DOCTOR_PATH: doctor}
