"""`edgecore run`: joins if needed, opens the store, starts the local API, and runs `edgecore.wiring`."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from pathlib import Path

from edgecore.cleanup.reset import resume_purge
from edgecore.identity.files import load_identity, lock_data_dir
from edgecore.identity.first_boot import ensure_joined
from edgecore.identity.token_file import discard_token_file
from edgecore.images.choice import find_runtime
from edgecore.localapi.server import serve_local_api
from edgecore.settings import Settings
from edgecore.store import Store, open_store
from edgecore.system.pod_address import add_pod_address
from edgecore.system.read_only import is_read_only, retry_when_writable
from edgecore.system.systemd import SystemdNotifier, notify_systemd
from edgecore.wiring import Edgecore, dns_server

log = logging.getLogger(__name__)


async def run_edge(settings: Settings) -> None:
    async with notify_systemd() as systemd:
        await _run(settings, systemd)


async def _run(settings: Settings, systemd: SystemdNotifier) -> None:
    data_dir = settings.data_dir
    if settings.join_url:
        with systemd.ready_if_waiting("joining"):
            await ensure_joined(
                settings.join_url, settings.token_file, settings.node, data_dir, settings.proxy
            )
    with lock_data_dir(data_dir):
        identity = load_identity(data_dir)
        if settings.pod_address:
            add_pod_address(settings.pod_address, data_dir)
        if settings.remove_token_file and settings.token_file:
            discard_token_file(settings.token_file)
        if is_read_only(data_dir):
            systemd.ready("the data folder is read-only")  # a later unit may be the one that remounts it
        store, closing_store = await retry_when_writable(data_dir, lambda: _open_store_in_thread(data_dir))
        with closing_store:
            device, node = Edgecore(settings, identity, store), identity.node
            async with (
                device.pod_api.serve(data_dir, settings.pod_address, settings.cluster_domain),
                dns_server(settings, store),
                serve_local_api(
                    store,
                    data_dir,
                    settings.listen,
                    node,
                    device.write_routes,
                    device.read_guard,
                    device.extra_routes,
                    device.refusals,
                    device.volumes.on_kubelet_watch,
                ) as address,
                device.mirror.serve() if device.mirror else nullcontext(),
            ):
                log.info("node %s serves its local API on %s port %d", node, *address)
                if not settings.images.cri_endpoint:
                    log.info("container runtime: %s", find_runtime(data_dir))
                systemd.ready(f"serving as {node}")
                await device.run()


async def _open_store_in_thread(data_dir: Path) -> tuple[Store, ExitStack]:
    """Opening checks every object, which can take minutes. The loop stays free for the watchdog and SIGTERM.

    It is a daemon thread, so exit does not wait for it: the store survives being interrupted at any point.
    """
    opened: Future[tuple[Store, ExitStack]] = Future()

    def open_it() -> None:
        if opened.set_running_or_notify_cancel():
            stack = ExitStack()
            try:
                resume_purge(data_dir)
                opened.set_result((stack.enter_context(open_store(data_dir)), stack))
            except Exception as error:
                opened.set_exception(error)

    threading.Thread(target=open_it, name="store check", daemon=True).start()
    return await asyncio.wrap_future(opened)
