"""What a list or a watch holds in memory, counted by tracemalloc and not by the clock."""

import asyncio
import os
import tracemalloc
from contextlib import contextmanager

import pytest
import uvloop

from cloudcore.kube import api as api_module
from cloudcore.kube.api import connect
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import SECRETS
from lab import busy_cluster
from lab.manifests import secret
from lab.waiting import eventually

LARGE = 50
MAX_BYTES = 6 << 20  # the large Secrets take 20 MiB as JSON


def create_large(client, value):
    for number in range(LARGE):
        client.create(secret(f"large-{number}", {"value": value}))


@contextmanager
def peak_below(max_bytes):
    tracemalloc.start()
    try:
        yield
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_bytes


def names_informer(api, namespace):
    return Informer(api, SECRETS, lambda obj: obj["metadata"]["name"], lambda *_: None, namespace=namespace)


@pytest.mark.parametrize("compressible", [False, True])
async def test_a_list_of_large_secrets_is_never_in_memory_at_once(
    cluster, namespace, api, start, compressible
):
    value = "x" * (300 << 10) if compressible else os.urandom(150 << 10).hex()
    create_large(cluster.api.within(namespace), value)
    informer = names_informer(api, namespace)
    with peak_below(MAX_BYTES):
        start(informer.run())
        await eventually(informer.loaded.is_set)
    assert len(informer.objects) == LARGE


async def test_a_burst_of_large_secrets_on_a_watch_is_never_in_memory_at_once(cluster, namespace, api, start):
    informer = names_informer(api, namespace)
    start(informer.run())
    await eventually(informer.loaded.is_set)
    create_large(cluster.api.within(namespace), "x" * (300 << 10))
    with peak_below(MAX_BYTES):
        await eventually(lambda: len(informer.objects) == LARGE)


async def test_the_limit_shrinks_after_a_large_page_and_grows_again(cluster, namespace, api, monkeypatch):
    monkeypatch.setattr(api_module, "_PAGE_BYTES", 100 << 10)
    client = cluster.api.within(namespace)
    for number in range(14):
        client.create(secret(f"secret-{number:02}", {"value": "x" * (60 << 10 if number < 6 else 1)}))
    assert [len(page["items"]) async for page in api.list_pages(SECRETS.path(namespace), limit=4)] == [
        4, 2, 2, 4, 2,
    ]  # fmt: skip


def test_a_list_that_is_read_slowly_arrives_whole_on_the_daemons_event_loop(cluster, namespace):
    """uvloop drops the unread end of a TLS stream if the server closes it while reading is paused.

    Where a pause falls depends on the reply's size, so pages of many sizes are read.
    """
    busy_cluster.add_helm_secrets(cluster.api, namespace, 40, 50_000)

    async def count_slowly(api, limit):
        count = 0
        async for part, _ in api.list_page(SECRETS.path(namespace), {"limit": limit}):
            count += len(part["items"])
            await asyncio.sleep(0.3)
        return count

    async def read_all(limits):
        async with connect(cluster.kubeconfig) as api:
            return await asyncio.gather(*(count_slowly(api, limit) for limit in limits))

    limits = list(range(10, 41))
    assert uvloop.run(read_all(limits)) == limits
