"""Which callers cost a TokenReview. The clock stands still, so no limit refills."""

import asyncio
from types import SimpleNamespace

import pytest

from cloudcore.trust import delegated_auth
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes, caller_network
from cloudcore.trust.refusals import RequestRefused
from lab.waiting import eventually


class Reviews:
    """Accepts the tokens that start with "valid", and never answers for those that start with "slow"."""

    def __init__(self):
        self.tokens = []

    async def create(self, path, body):
        token = body["spec"].get("token")
        if token is None:
            return {"status": {"allowed": True}}
        self.tokens.append(token)
        if token.startswith("slow"):
            await asyncio.Event().wait()
        return {"status": {"authenticated": token.startswith("valid"), "user": {"username": "ann"}}}


@pytest.fixture
def caller(monkeypatch):
    async def status(token, address="192.0.2.1"):
        headers = {"Authorization": f"Bearer {token}"}
        request = SimpleNamespace(headers=headers, remote=address, get_extra_info=lambda _: None)
        try:
            await auth.require(request, ResourceAttributes("list", "nodes"))
        except RequestRefused as refused:
            return refused.status
        return 200

    caller = SimpleNamespace(status=status, api=Reviews(), now=0)
    monkeypatch.setattr(delegated_auth, "time", SimpleNamespace(monotonic=lambda: caller.now))
    monkeypatch.setattr(delegated_auth, "Informer", lambda *_, **__: None)
    auth = DelegatedAuth(caller.api, None)
    return caller


async def test_invalid_tokens_from_one_address_cost_a_burst_of_reviews_and_then_two_a_second(caller):
    assert [await caller.status(n) for n in range(50)] == [401] * 12 + [429] * 38
    caller.now += 1
    assert [await caller.status(n) for n in range(3)] == [401, 401, 429]
    assert len(caller.api.tokens) == 14


async def test_valid_tokens_do_not_count(caller):
    assert {await caller.status(f"valid-{n}") for n in range(50)} == {200}


async def test_a_token_that_passed_long_ago_gets_through_a_flood_from_its_own_address_and_others(caller):
    await caller.status("valid")
    caller.now += 3600
    flood = [asyncio.create_task(caller.status(f"slow-{n}", f"192.0.2.{n // 20 + 1}")) for n in range(100)]
    await eventually(lambda: sum(task.done() for task in flood) == 100 - 16)
    assert await caller.status("valid") == 200
    assert caller.api.tokens.count("valid") == 2
    for task in flood:
        task.cancel()


def test_an_ipv6_network_counts_as_one_address():
    addresses = ["2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1", "::ffff:192.0.2.1", "192.0.2.1", None]
    networks = ["2001:db8::/64", "2001:db8::/64", "2001:db8:0:1::/64", "192.0.2.1", "192.0.2.1", ""]
    assert list(map(caller_network, addresses)) == networks
