"""Informers that share a reflector, against a scripted API server, so that each race happens in a known order."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CONFIG_MAPS
from kubetether.handlers import FAILURE_PREFIX
from lab.waiting import eventually


def config_map(name, version, **labels):
    metadata = {"name": name, "uid": name, "resourceVersion": str(version), "labels": labels}
    return {"metadata": metadata, "data": {"values": [version]}}


def value_of(obj):
    return obj["data"]["values"][0]


class ScriptedApi:
    """Each list waits for `answer`, and each watch for `send`."""

    namespaces_of = Api.namespaces_of

    def __init__(self):
        self.watch_namespaces = frozenset()
        self.reflectors = {}
        self.lists = []  # (parameters, future) of those not answered yet
        self.watches_opened = self.watches_open = 0
        self._events = asyncio.Queue()

    async def list_pages(self, path, **params):
        self.lists.append(request := (params, asyncio.get_running_loop().create_future()))
        try:
            page = await request[1]
        finally:
            self.lists.remove(request)
        yield page

    @asynccontextmanager
    async def watch(self, path, params, deadline_seconds):
        async def events():
            while True:
                event = await self._events.get()
                self._events.task_done()
                if isinstance(event, Exception):
                    raise event
                yield event

        self.watches_opened += 1
        self.watches_open += 1
        try:
            yield events()
        finally:
            self.watches_open -= 1

    async def answer(self, version, *items):
        await eventually(lambda: self.lists)
        [(_, future)] = self.lists
        if isinstance(version, Exception):
            future.set_exception(version)
        else:
            future.set_result({"metadata": {"resourceVersion": str(version)}, "items": list(items)})
        await asyncio.sleep(0)

    async def send(self, kind, obj=None):
        self._events.put_nowait({"type": kind, "object": obj} if obj else kind)
        await self._events.join()


@pytest.fixture
async def server():
    return ScriptedApi()


@pytest.fixture
async def follow(server):
    """Starts an informer that notes its changes."""
    tasks = []

    async def follow(parse=value_of, on_change=None, **options):
        changes = []
        informer = Informer(
            server, CONFIG_MAPS, parse, on_change or (lambda *change: changes.append(change)), **options
        )
        informer.changes, informer.task = changes, asyncio.create_task(informer.run())
        tasks.append(informer.task)
        await asyncio.sleep(0)
        return informer

    yield follow
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert not server.reflectors and not server.watches_open


@pytest.fixture
async def first(server, follow):
    """An informer that has listed `a` at version 1, and is watching."""
    informer = await follow()
    await server.answer(1, config_map("a", 1))
    return informer


async def late(server, follow, **options):
    informer = await follow(**options)
    await eventually(lambda: server.lists)
    return informer


async def test_a_late_informer_lists_while_the_watch_goes_on_for_the_others(server, follow, first):
    second = await late(server, follow)
    await server.send("MODIFIED", config_map("a", 2))
    await server.send("MODIFIED", config_map("a", 3))
    assert first.changes == [(None, 1), (1, 2), (2, 3)]
    assert not second.loaded.is_set() and not second.objects
    await server.answer(2, config_map("a", 2))
    assert second.changes == [(None, 2), (2, 3)]
    assert server.watches_opened == 1


async def test_a_late_informers_backlog_keeps_only_each_objects_latest_parsed_form(server, follow, first):
    parsed = []
    second = await late(server, follow, parse=lambda obj: parsed.append(value_of(obj)) or parsed[-1])
    await server.send("MODIFIED", config_map("a", 2))
    await server.send("ADDED", config_map("b", 3))
    await server.send("MODIFIED", config_map("a", 4))
    await server.send("DELETED", config_map("b", 5))
    assert parsed == [2, 3, 4]
    await server.answer(1, config_map("a", 1))
    assert second.changes == [(None, 1), (1, 4)]


async def test_an_informer_of_several_namespaces_gets_no_call_once_cancelled(server, follow):
    server.watch_namespaces = frozenset({"one", "two"})
    first = await follow(on_change=lambda *_: second.task.cancel(), namespace="one")
    second = await follow()
    await eventually(lambda: len(server.lists) == 2)
    server.lists[0][1].set_result({"metadata": {"resourceVersion": "1"}, "items": [config_map("a", 1)]})
    await asyncio.wait([second.task])
    assert first.objects and not second.changes


async def test_a_lagging_watch_does_not_take_a_late_informer_back(server, follow, first):
    second = await late(server, follow)
    await server.answer(10, config_map("a", 10))
    await server.send("ADDED", config_map("gone", 8))
    await server.send("DELETED", config_map("gone", 9))
    await server.send("MODIFIED", config_map("a", 10))
    await server.send("MODIFIED", config_map("a", 11))
    assert second.changes == [(None, 10), (10, 11)]
    assert first.objects == second.objects


async def test_after_a_restore_lower_versions_reach_a_late_informer(server, follow, first):
    second = await late(server, follow)
    await server.answer(10, config_map("a", 10))
    await server.send(ApiError(410, "Expired", "too old"))
    await server.answer(2, config_map("a", 2))
    await server.send("MODIFIED", config_map("a", 3))
    assert second.changes == [(None, 10), (10, 2), (2, 3)]


async def test_versions_that_cannot_be_ordered_cost_a_relist_for_all(server, follow, first):
    second = await late(server, follow)
    await server.answer("x", config_map("a", "x"))
    assert not second.loaded.is_set()
    await server.answer("y", config_map("a", "y"))
    assert first.objects == second.objects == {("", "a"): "y"}


async def test_an_informer_that_joins_during_a_list_gets_a_whole_one(server, follow):
    await late(server, follow)
    joined_at, second = time.monotonic(), await follow()
    await server.answer(1, config_map("a", 1))
    assert not second.loaded.is_set()
    await server.answer(2, config_map("a", 1), config_map("b", 2))
    assert len(second.objects) == 2 and second.listed_at >= joined_at


async def test_a_late_informers_failed_list_is_its_own_problem(server, follow, first):
    second = await late(server, follow)
    await server.answer(ApiError(500, "InternalError", "no"))
    assert (first.problem, second.problem.status, second.loaded.is_set()) == (None, 500, False)
    await server.answer(1, config_map("a", 1))
    assert (second.problem, second.objects, server.watches_opened) == (None, first.objects, 1)


async def test_a_broken_watch_is_a_problem_for_all_and_one_relist_serves_all(server, follow, first):
    second = await late(server, follow)
    await server.send(ApiError(0, "Unreachable", "cut"))
    assert first.problem is second.problem and first.objects
    await asyncio.sleep(0)
    await server.answer(2, config_map("b", 2))
    assert first.objects == second.objects == {("", "b"): 2}
    assert first.problem is second.problem is None


async def test_list_again_counts_from_the_informers_own_list(server, follow, first):
    between = time.monotonic()
    second = await late(server, follow)
    await server.answer(1, config_map("a", 1))
    second.list_again(between)
    await server.send("MODIFIED", config_map("a", 2))
    assert not server.lists
    first.list_again(between)
    await server.answer(2, config_map("a", 2))
    assert first.listed_at == second.listed_at > between


async def test_a_parse_that_changes_the_object_affects_no_other(server, follow):
    def take(obj):
        return obj["data"]["values"].pop()

    informers = await asyncio.gather(follow(take), follow(take), follow(take))
    await server.answer(1, config_map("a", 1))
    deep = config_map("a", 2)
    for _ in range(5000):
        deep["nested"] = [deep.get("nested")]
    await server.send("MODIFIED", deep)
    assert [informer.changes for informer in informers] == [[(None, 1), (1, 2)]] * 3


async def test_failing_handlers_affect_no_other_informer(server, follow, caplog):
    def fail(*_):
        raise RuntimeError("a bug")

    failing, sound = await asyncio.gather(follow(on_change=fail, on_state=fail), follow())
    await server.answer(1, config_map("a", 1))
    await server.send("MODIFIED", config_map("a", 2))
    assert sound.changes == [(None, 1), (1, 2)]
    assert failing.objects == sound.objects and not failing.task.done()
    assert [message.startswith(FAILURE_PREFIX) for message in caplog.messages] == [True, True]
    caplog.clear()


async def test_a_cancelled_informer_gets_no_further_call_and_the_watch_outlives_it(server, follow):
    def cancel_second(old, new):
        if new == 2:
            second.task.cancel()

    first, second, third = await asyncio.gather(follow(on_change=cancel_second), follow(), follow())
    await server.answer(1, config_map("a", 1))
    await server.send("MODIFIED", config_map("a", 2))
    first.task.cancel()
    await asyncio.wait([first.task, second.task])
    await server.send("MODIFIED", config_map("a", 3))
    assert (second.changes, third.objects, server.watches_opened) == ([(None, 1)], {("", "a"): 3}, 1)


async def test_a_label_selector_is_applied_to_a_watch_that_has_none(server, follow, first):
    tills = await late(server, follow, label_selector="app=till")
    assert server.lists[0][0]["labelSelector"] == "app=till"
    await server.answer(1)
    await server.send("MODIFIED", config_map("a", 2, app="till"))
    await server.send("MODIFIED", config_map("a", 3, app="kiosk"))
    first.list_again(time.monotonic())
    await server.answer(4, config_map("a", 3, app="kiosk"), config_map("b", 4, app="till"))
    assert tills.changes == [(None, 2), (2, None), (None, 4)]
    assert len(server.reflectors) == 1


@pytest.mark.parametrize("options", [{"namespace": "shop"}, {"field_selector": "metadata.name=a"}])
async def test_another_namespace_or_field_selector_has_its_own_watch(server, follow, first, options):
    await follow(**options)
    await server.answer(1)
    assert server.watches_open == 2


async def test_an_unexpected_exception_reaches_the_informers_task(server, follow, first):
    await server.send("ADDED", {"no": "metadata"})
    with pytest.raises(KeyError):
        await first.task


async def test_views_of_a_connection_share_reflectors_unless_they_impersonate(offline_api):
    assert offline_api.writing_while(lambda: False).reflectors is offline_api.reflectors
    assert offline_api.as_node("till").reflectors is not offline_api.reflectors
