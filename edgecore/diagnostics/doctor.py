"""Runs the checks in order. Each check of the link needs those before it; the device's checks always run.

A running edgecore runs the checks itself, so they use its settings, its environment and its broker connection.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from bus.address import BrokerAddress, parse_broker
from bus.topics import Topics
from bus.uplink import Uplink
from edgecore.agent.calls import CloudCaller
from edgecore.diagnostics.device_checks import CheckWarning, check_clock, check_disk, check_runtime
from edgecore.diagnostics.findings import CHECKS, KUBELET_CHECKS, CheckVerdict, Finding
from edgecore.diagnostics.kubelet_checks import KubeletChecks
from edgecore.diagnostics.link_checks import LinkChecks
from edgecore.diagnostics.network_checks import (
    BrokerPath,
    CheckSkipped,
    check_dns,
    check_proxy,
    check_tcp,
    check_tls,
)
from edgecore.diagnostics.pod_api_checks import PodApiChecks
from edgecore.diagnostics.pod_dns_check import check_pod_dns
from edgecore.diagnostics.session_history import SessionHistory
from edgecore.identity.files import Identity, load_identity
from edgecore.settings import Settings
from kubetether.errors import UserError
from proto.messages import Reply

_NETWORK_CHECKS: dict[str, Callable[[BrokerPath], Awaitable[str]]] = {
    "dns": check_dns,
    "proxy": check_proxy,
    "tcp": check_tcp,
    "tls": check_tls,
}
_NO_ANSWER = {
    "dns": ("the name server", "check /etc/resolv.conf and the network"),
    "proxy": ("the proxy", "check --proxy or HTTPS_PROXY, and that the proxy can reach the broker"),
    "tcp": ("the broker's address", "check the network, and that no firewall drops this port"),
    "tls": ("the broker", "check the link, its MTU, and that this port speaks TLS"),
    "login": ("the broker", "check the URL's scheme and port, and see the broker's log"),
    "disk": ("the disk", "see the kernel's log"),
    "runtime": ("the container runtime", "restart it"),
}


class Doctor:
    def __init__(self, settings: Settings, timeout_seconds: float, store_error: str = "") -> None:
        self._settings = settings
        self._timeout_seconds = timeout_seconds
        self._store_error = store_error
        self._findings: dict[str, Finding] = {}

    async def run_in_daemon(
        self,
        brokers: Sequence[BrokerAddress],
        link_checks: LinkChecks,
        kubelet_checks: KubeletChecks,
        pod_api_checks: PodApiChecks,
    ) -> list[Finding]:
        identity = self._check_identity()
        if identity and await self._check_network(identity, brokers):
            await self._check_link(link_checks)
        if self._record(await self._run_check("kubelet", kubelet_checks.check_calls(self._timeout_seconds))):
            self._record(await self._run_check("kubectl", kubelet_checks.check_server(self._timeout_seconds)))
            answers = self._findings["kubectl"].verdict is CheckVerdict.OK
            pod_dns = check_pod_dns(
                self._settings, kubelet_checks.client if answers else None, self._timeout_seconds
            )
            self._record(await self._run_check("pod-dns", pod_dns))
            has_kubelet = self._findings["kubelet"].verdict is not CheckVerdict.SKIPPED
            for name, check in (
                ("kube-proxy", pod_api_checks.check_proxy),
                ("pod-api", pod_api_checks.check_api),
            ):
                skipped = Finding(name, CheckVerdict.SKIPPED, self._findings["kubelet"].detail)
                self._record(await self._run_check(name, check()) if has_kubelet else skipped)
        return await self._check_device(identity, link_checks.skew_seconds)

    async def run_standalone(self) -> list[Finding]:
        """Makes its own connection. The caller has locked the data folder, so no edgecore is connected."""
        settings, identity = self._settings, self._check_identity()
        for name in KUBELET_CHECKS:
            self._record(Finding(name, CheckVerdict.SKIPPED, "it needs a running edgecore"))
        if identity is None:
            return await self._check_device(None, None)
        brokers = await self._check_network(
            identity, settings.brokers or [*map(parse_broker, identity.brokers)]
        )
        if not brokers:
            return await self._check_device(identity, None)
        topics = settings.topics or Topics(identity.topic_prefix)
        uplink = Uplink(identity.node, identity.credentials, brokers, topics, settings.broker_access)
        link_checks = _wire_link_checks(uplink)
        running = asyncio.create_task(uplink.run(), name="uplink")
        try:
            await self._check_link(link_checks)
        finally:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running
        return await self._check_device(identity, link_checks.skew_seconds)

    async def check_mirror(self, address: str) -> Finding:
        from edgecore.diagnostics.mirror_check import check_mirror

        return await self._run_check(
            "mirror", check_mirror(self._settings.images, address, self._timeout_seconds)
        )

    def _check_identity(self) -> Identity | None:
        try:
            identity = load_identity(self._settings.data_dir)
        except UserError as error:
            self._record(Finding("identity", CheckVerdict.FAILED, error.cause, error.remedy))
            return None
        self._record(Finding("identity", CheckVerdict.OK, f"joined as {identity.node}"))
        return identity

    async def _check_network(
        self, identity: Identity, brokers: Sequence[BrokerAddress]
    ) -> list[BrokerAddress]:
        """The brokers that pass. One is enough, so the failure of another is a warning."""
        paths = [
            BrokerPath(address, self._settings.broker_access, identity.credentials) for address in brokers
        ]
        for name, check in _NETWORK_CHECKS.items():
            found = await asyncio.gather(*(self._run_check(name, check(path)) for path in paths))
            paths = [
                path for path, each in zip(paths, found, strict=True) if each.verdict != CheckVerdict.FAILED
            ]
            failed = [each for each in found if each.verdict == CheckVerdict.FAILED]
            detail = "; ".join(dict.fromkeys(each.detail for each in failed or found))
            if not paths:
                self._record(Finding(name, CheckVerdict.FAILED, detail, failed[0].remedy if failed else ""))
                break
            if failed:
                self._record(Finding(name, CheckVerdict.WARNING, detail, failed[0].remedy))
            else:
                self._record(Finding(name, found[0].verdict, detail))
        return [path.address for path in paths]

    async def _check_link(self, link_checks: LinkChecks) -> None:
        if self._record(await self._run_check("login", link_checks.check_login())) and self._record(
            await self._run_check("acl", link_checks.check_acl(self._timeout_seconds))
        ):
            self._record(await self._run_check("session", link_checks.check_session()))

    async def _check_device(self, identity: Identity | None, skew_seconds: float | None) -> list[Finding]:
        if identity:
            images, certificate = self._settings.images, identity.credentials.certificate
            disk = self._settings.data_dir, self._store_error, images.max_used_percent
            self._record(
                await self._run_check("clock", asyncio.to_thread(check_clock, certificate, skew_seconds))
            )
            self._record(await self._run_check("disk", asyncio.to_thread(check_disk, *disk)))
            self._record(await self._run_check("runtime", check_runtime(images)))
        return in_order(self._findings)

    async def _run_check(self, name: str, check: Awaitable[str]) -> Finding:
        try:
            # The other checks do not wait, or have their own time-outs, because silence is a result for them.
            async with asyncio.timeout(self._timeout_seconds if name in _NO_ANSWER else None):
                return Finding(name, CheckVerdict.OK, await check)
        except CheckSkipped as reason:
            return Finding(name, CheckVerdict.SKIPPED, str(reason))
        except UserError as error:
            verdict = CheckVerdict.WARNING if isinstance(error, CheckWarning) else CheckVerdict.FAILED
            return Finding(name, verdict, error.cause, error.remedy)
        except TimeoutError:
            who, remedy = _NO_ANSWER[name]
            return Finding(
                name, CheckVerdict.FAILED, f"{who} gave no answer in {self._timeout_seconds} s", remedy
            )

    def _record(self, finding: Finding) -> bool:
        self._findings[finding.check] = finding
        return finding.verdict != CheckVerdict.FAILED


def _wire_link_checks(uplink: Uplink) -> LinkChecks:
    """The part of `edgecore.wiring` that the checks need. Nothing is synced, so the store is never opened."""
    caller, history = CloudCaller(uplink), SessionHistory()
    uplink.router.route(Reply, caller.on_reply)
    uplink.session_opened.add(caller.on_session_changed, history.on_session_opened)
    uplink.session_ended.add(caller.on_session_changed, history.on_session_ended)
    return LinkChecks(uplink, caller, history)


def in_order(found: dict[str, Finding]) -> list[Finding]:
    return [found.get(name) or Finding(name, CheckVerdict.SKIPPED, "not reached") for name in CHECKS]
