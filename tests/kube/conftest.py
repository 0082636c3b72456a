import asyncio
from contextlib import suppress

import pytest

from cloudcore.kube.api import connect


@pytest.fixture
async def api(cluster):
    async with connect(cluster.kubeconfig) as api:
        yield api


@pytest.fixture
async def start(request):
    """Runs a coroutine until the test ends. Ask for it after `api`, so that it stops first."""
    tasks = []
    yield lambda coroutine: tasks.append(asyncio.create_task(coroutine, name=request.node.name))
    for task in tasks:
        task.cancel()
    for task in tasks:
        with suppress(asyncio.CancelledError):
            await task


@pytest.fixture
def eventually():
    async def wait(condition):
        async with asyncio.timeout(60):
            while not (value := condition()):
                await asyncio.sleep(0.01)
        return value

    return wait
