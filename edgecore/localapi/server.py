"""Starts and stops the local API. The kubeconfig is written last, so a client that finds a new one can connect."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from edgecore.localapi.connections import serve_https
from edgecore.localapi.credentials import ApiCredentials, load_credentials, write_kubeconfig
from edgecore.localapi.refusals import Refusals
from edgecore.localapi.routes import ExtraRoute, RequestRouter
from edgecore.localapi.watches import MAX_WATCHES, WatchHook
from edgecore.localapi.writes import ReadGuard, WriteRoutes, allow_read
from edgecore.store import Store
from edgecore.system.read_only import is_read_only, retry_when_writable
from kubetether.errors import UserError

MAX_CONNECTIONS = MAX_WATCHES + 76


@asynccontextmanager
async def serve_local_api(
    store: Store,
    data_dir: Path,
    listen: tuple[str, int],
    node: str,
    writes: WriteRoutes | None = None,
    read_guard: ReadGuard = allow_read,
    extra_routes: Mapping[str, ExtraRoute] | None = None,
    refusals: Refusals | None = None,
    on_kubelet_watch: WatchHook | None = None,
) -> AsyncIterator[tuple[str, int]]:
    """Serves until the block ends. Yields the address, with the port that was picked for port 0."""
    credentials = await retry_when_writable(data_dir, lambda: _load_credentials(data_dir))
    refusals = refusals or Refusals(node)
    routes = RequestRouter(
        store,
        credentials.token,
        node,
        writes or {},
        read_guard,
        extra_routes or {},
        refusals,
        on_kubelet_watch,
    )
    async with serve_https(
        routes.handle,
        listen,
        credentials.context,
        name="the local API",
        remedy="give --listen a free port on one of this machine's addresses",
        max_connections=MAX_CONNECTIONS,
        on_lost=refusals.on_connection_lost,
        on_closing=routes.reads.watches.close,
    ) as (host, port):

        async def publish() -> None:
            with _folder_errors(data_dir):
                write_kubeconfig(data_dir, credentials, host, port, node)

        async with _now_or_once_writable(data_dir, publish):
            yield host, port


async def _load_credentials(data_dir: Path) -> ApiCredentials:
    with _folder_errors(data_dir):
        return await load_credentials(data_dir)


@asynccontextmanager
async def _now_or_once_writable(data_dir: Path, write: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Writes before the block, or in the background if the folder is read-only."""
    if not is_read_only(data_dir):
        await write()
        yield
        return
    async with asyncio.TaskGroup() as tasks:
        later = tasks.create_task(retry_when_writable(data_dir, write), name="kubeconfig")
        yield
        later.cancel()


@contextmanager
def _folder_errors(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot keep the local API's credentials in {data_dir}: {error.strerror}",
            "check that the folder can be written and its disk has room",
        ) from error
