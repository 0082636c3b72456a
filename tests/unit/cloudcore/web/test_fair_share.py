import asyncio

import pytest

from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.fair_share import FairShare


@pytest.fixture
async def ask():
    """Asks for one of four places. Returns the users of all requests that are then open, oldest first."""
    share, requests = FairShare(4), {}

    async def serve(user, group):
        with share.hold(asyncio.current_task(), user, "logs are being read", group):
            await asyncio.Event().wait()

    async def ask(users, group=""):
        for user in users:
            requests[request := asyncio.create_task(serve(user, group))] = user
            for _ in range(2):  # it starts, and then the request that it cancelled ends
                await asyncio.sleep(0)
            if request.done():
                request.result()
        return "".join(user for request, user in requests.items() if not request.done())

    yield ask
    share.cancel_all()
    await asyncio.wait(requests, timeout=30)
    assert not share._users


async def test_a_user_alone_gets_every_place_and_no_more(ask):
    assert await ask("aaaa") == "aaaa"
    with pytest.raises(RequestRefused, match="4 logs are being read already"):
        await ask("a")


async def test_others_take_places_until_the_shares_are_even(ask):
    assert await ask("aaaabb") == "aabb"
    assert await ask("cd") == "abcd"
    for user in "ae":
        with pytest.raises(RequestRefused):
            await ask(user)


async def test_each_group_has_its_own_places(ask):
    await ask("aaaa", "one")
    assert await ask("aab", "two") == "aaaaaab"
