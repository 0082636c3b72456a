import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from cloudcore.controllers.pods import api_proxy
from cloudcore.kube.pod_requests import PodResponse
from proto.limits import MIB
from proto.streams.api import TokenPod


async def test_a_nodes_responses_are_slowed_once_it_has_had_its_burst_and_others_are_not(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += seconds

    @asynccontextmanager
    async def send_as_pod(*_):
        yield PodResponse(200, [], AsyncMock(side_effect=[*[bytes(MIB)] * 20, b""]))

    monkeypatch.setattr(api_proxy, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(api_proxy, "asyncio", Mock(wraps=asyncio, sleep=sleep))
    monkeypatch.setattr(api_proxy, "send_as_pod", send_as_pod)
    monkeypatch.setattr(api_proxy, "pod_of_token", lambda _: TokenPod("shop", "till", "uid"))
    budgets = Mock(why_not=lambda _: "", wait_for_room=AsyncMock())
    proxy = api_proxy.PodApiProxy(Mock(), Mock(), Mock(), Mock(), budgets, enabled=True)
    ended_at = []
    for node in ("a", "b", "a"):
        stream = Mock(request=json.dumps(["GET", "/openapi/v2", "token"]).encode(), write=AsyncMock())
        await proxy.service.serve(node, stream)
        ended_at.append(clock.now)
    assert ended_at == pytest.approx([0, 0, 8])
