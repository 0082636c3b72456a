"""A follower takes its plans and payloads from the leader, or else makes them itself."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from prometheus_client import REGISTRY

from bus.registry.documents import digest_of
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.trust.certificates import Authority
from cloudcore.web import leader_images
from cloudcore.web.server import serve_https
from lab.servers.registry import Registry
from proto.images.exchange import PartialPayload
from proto.work.prepull import RegistryLogin
from support.planned_images import (
    NEW,
    OLD,
    Replica,
    blob,
    read,
    rebuilt,
    recipes,
    tar,
    wanting_login,
)
from support.registry_front import fronts_of

LOGINS = [RegistryLogin("user", "sesame")]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        registry.push("app:1", [OLD])
        registry.push("app:2", [NEW])
        yield registry


@pytest.fixture
async def fleet(registry, tmp_path, monkeypatch):
    """A leader and its follower, which speak HTTPS. `election` is what both believe."""
    monkeypatch.setattr(leader_images, "KEEP_ALIVE_SECONDS", 0.05)
    credentials = Authority.generate().issue_cloud("cloudcore")
    election = SimpleNamespace(is_follower=True, is_leader=lambda: True, leader_url=None)
    app, auth = web.Application(), SimpleNamespace(is_replica=lambda _: True)
    client = leader_images.LeaderImages(election, SimpleNamespace(credentials=credentials))
    async with fronts_of(registry) as front, AsyncExitStack() as planners, AsyncExitStack() as stack:
        server = await front(wanting_login())
        leader, follower = (
            Replica(registry, server, tmp_path / "cache", leader=one) for one in (None, client)
        )
        for one in (leader, follower):
            planners.push_async_callback(one.planner.close)
        leader_images.LeaderImagesRoute(leader.planner, auth, election).add_to(app)
        host, port = await stack.enter_async_context(serve_https(app, ("127.0.0.1", 0), credentials))
        election.leader_url = f"https://{host}:{port}"
        yield SimpleNamespace(leader=leader, follower=follower, election=election, stop_leader=stack.aclose)


def downloads():
    return REGISTRY.get_sample_value("kubetether_image_downloads_total")


async def test_a_follower_copies_what_the_leader_makes_and_checks_each_login(registry, fleet, tmp_path):
    before = downloads(), recipes()
    asked = (one.fetch("app:2", ["app:1"], logins=LOGINS) for one in [fleet.follower] * 5 + [fleet.leader])
    ((planned, recipe),) = set(await asyncio.gather(*asked))
    assert rebuilt(planned, recipe, tar(registry, "app:1"), tmp_path) == tar(registry, "app:2")
    assert (await fleet.follower.fetch("app:2", logins=LOGINS))[1] == blob(registry, "app:2").content
    assert (downloads(), recipes()) == (before[0] + 2, before[1] + 1)
    with pytest.raises(ImageError, match="unauthorized"):
        await fleet.follower.fetch("app:2", ["app:1"])

    await fleet.stop_leader()
    partial = PartialPayload(digest_of(tar(registry, "app:2")), planned.digest, 1000, planned.bases)
    assert (await fleet.follower.fetch("app:2", ["app:1"], [partial], LOGINS))[1] == recipe[1000:]
    assert recipes() == before[1] + 1


@pytest.mark.parametrize("fault", ["stopped", "deposed", "silent", "failing"])
async def test_a_follower_makes_a_planned_payload_itself_if_the_leader_does_not(
    registry, fleet, tmp_path, monkeypatch, fault
):
    @asynccontextmanager
    async def hold_payload(_):
        if fault == "failing":
            raise TransientImageError("its disk is full")
        yield await asyncio.Event().wait()

    transfer = await fleet.follower.planner.plan(fleet.follower.request("app:2", ["app:1"]), LOGINS)
    made = recipes()
    if fault == "stopped":
        await fleet.stop_leader()
    elif fault == "deposed":
        fleet.election.is_leader = lambda: False
    else:
        monkeypatch.setattr(fleet.leader.planner, "hold_payload", hold_payload)
        monkeypatch.setattr(leader_images, "KEEP_ALIVE_SECONDS", 60)
        monkeypatch.setattr(leader_images, "SILENCE_SECONDS", 0.2)
    assert rebuilt(*await read(transfer), tar(registry, "app:1"), tmp_path) == tar(registry, "app:2")
    assert recipes() == made + 1
