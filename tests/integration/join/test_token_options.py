"""What a token allows, and the commands that make, list and revoke it."""

import asyncio
import base64
import json
from datetime import UTC, datetime, timedelta

import pytest

from cloudcore.kube.api import connect
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.trust.tokens import TokenUsage, find_token, revoke_token
from edgecore.identity.renewal import renew_over_https
from kubetether.errors import UserError
from proto.token import JoinToken
from support.join_server import lose_reply, serving


async def usage(cloud, token):
    return (await find_token(cloud.api, "kubetether", token.id)).usage


async def test_uses_are_exact_when_devices_race_through_several_cloudcores(cloud, cluster, tmp_path):
    token = await cloud.mint(uses=7)
    async with (
        serving(cloud.replica_routes(), cloud.authority) as b,
        serving(cloud.replica_routes(), cloud.authority) as c,
    ):
        urls = [cloud.url, b, c]
        joins = [cloud.join(f"till-{n}", tmp_path / str(n), token, urls[n % 3]) for n in range(24)]
        outcomes = await asyncio.gather(*joins, return_exceptions=True)
    refused = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert len(refused) == 17 and all("used up" in str(error) for error in refused)
    assert cluster.api.names("Node") == {outcome.node for outcome in outcomes if outcome not in refused}
    assert await usage(cloud, token) == TokenUsage(7)


async def test_the_losers_of_a_race_for_a_name_cost_no_use(cloud, tmp_path):
    token = await cloud.mint(uses=10)
    async with (
        serving(cloud.replica_routes(), cloud.authority) as b,
        serving(cloud.replica_routes(), cloud.authority) as c,
    ):
        joins = [
            cloud.join("till", tmp_path / str(n), token, url) for n, url in enumerate([cloud.url, b, c] * 2)
        ]
        outcomes = await asyncio.gather(*joins, return_exceptions=True)
    assert sum("another key" in str(outcome) for outcome in outcomes) == 5
    assert await usage(cloud, token) == TokenUsage(1)


async def test_a_repeat_costs_no_use_but_a_deleted_node_needs_one(cloud, cluster, tmp_path):
    token = await cloud.mint(uses=1)
    async with serving(cloud.routes, cloud.authority, [lose_reply]) as url:
        with pytest.raises(UserError, match="try again"):
            await cloud.join("till", tmp_path / "a", token, url)
    assert (await cloud.join("till", tmp_path / "a", token)).node == "till"
    assert await usage(cloud, token) == TokenUsage(1)
    cluster.api.delete("Node", "till")
    with pytest.raises(UserError, match="used up"):
        await cloud.join("till", tmp_path / "a", token)


@pytest.mark.parametrize(("status", "written", "kept"), [(0, False, 1), (0, True, 1), (403, False, 0)])
async def test_a_join_interrupted_at_the_node_write_continues_with_the_same_use(
    cloud, cluster, tmp_path, status, written, kept
):
    token = await cloud.mint(uses=1)
    async with connect(cluster.kubeconfig) as api:

        async def break_off(path, body):
            if written:
                await cloud.api.create(path, body)
            raise ApiError(status, "", "broken off")

        api.create = break_off
        async with serving(cloud.replica_routes(api), cloud.authority) as url:
            with pytest.raises(UserError, match="cloudcore's log"):
                await cloud.join("till", tmp_path / "a", token, url)
    assert len((await usage(cloud, token)).reserved) == kept
    await cloud.join("till", tmp_path / "a", token)
    assert await usage(cloud, token) == TokenUsage(1)


async def test_each_refusal_has_its_own_cause_and_costs_no_use(cloud, cluster, tmp_path):
    revoked, spent, bound, spare = [
        await cloud.mint(**options) for options in ({}, {"uses": 1}, {"node": "x", "uses": 1}, {"uses": 1})
    ]
    await cloud.join("first", tmp_path / "first", revoked)
    await cloud.join("second", tmp_path / "second", spent)
    await revoke_token(cloud.api, "kubetether", revoked.id)
    for token, name, message in [
        (revoked, "till", "was revoked"),
        (await cloud.mint(timedelta(0)), "till", "expired at"),
        (spent, "till", "used up"),
        (bound, "till", "only for the node x"),
        (spare, "first", "another key"),
    ]:
        with pytest.raises(UserError, match=message):
            await cloud.join(name, tmp_path / "a", token)
    assert cluster.api.names("Node") == {"first", "second"}
    assert await usage(cloud, bound) == await usage(cloud, spare) == TokenUsage(0)


async def test_a_prefix_admits_only_the_names_that_begin_with_it(cloud, cluster, tmp_path):
    token = await cloud.mint(node_prefix="till-", uses=2)
    for name in ("worker-9", "till", "a-till-1"):
        with pytest.raises(UserError, match="only for names that begin with till-"):
            await cloud.join(name, tmp_path / "a", token)
    await cloud.join("till-1", tmp_path / "a", token)
    assert (cluster.api.names("Node"), await usage(cloud, token)) == ({"till-1"}, TokenUsage(1))
    stored = cluster.api.get("Secret", f"join-token-{token.id}", "kubetether")
    assert base64.b64decode(stored["data"]["format"]) == b"2"


async def test_replacement_keeps_the_node_and_ends_the_old_key(cloud, cluster, tmp_path):
    first = await cloud.mint(node="till", replace=True, uses=1, labels={"region": "north"})
    old = await cloud.join("till", tmp_path / "old", first)
    before = cluster.api.patch("Node", "till", {"metadata": {"labels": {"by": "hand"}}})["metadata"]

    second = await cloud.mint(node="till", replace=True, uses=1, labels={"model": "b"})
    for _ in range(2):
        await cloud.join("till", tmp_path / "new", second)
    after = cluster.api.get("Node", "till")["metadata"]
    assert after["uid"] == before["uid"] and after["labels"] == before["labels"] | {"model": "b"}
    assert after["labels"]["region"] == "north"
    assert after["annotations"][KEY_ANNOTATION] != before["annotations"][KEY_ANNOTATION]

    for token, message in [(cloud.token, "another key"), (first, "used up"), (second, "used up")]:
        with pytest.raises(UserError, match=message):
            await cloud.join("till", tmp_path / "old", token)
    with pytest.raises(UserError, match="belongs to another device"):
        await renew_over_https(old, tmp_path / "old", None)
    assert cluster.api.get("Node", "till")["metadata"] == after


async def test_replacement_never_takes_somebody_elses_node(cloud, cluster, tmp_path):
    cluster.api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}})
    with pytest.raises(UserError, match="did not join through kubetether"):
        await cloud.join("worker", tmp_path / "a", await cloud.mint(node="worker", replace=True))


def test_tokens_are_made_listed_and_revoked(installation):
    def command(*arguments):
        return installation.cloudcore("token", *arguments).stdout

    fleet = JoinToken.parse(
        command(
            "--ttl=2h", "--uses=5", "--node-prefix=till-", "--label=region=north", "--label=example.com/new="
        )
    )
    swap = JoinToken.parse(command("--replace", "--node=till", "--dedicated", "--no-kubelet"))
    assert "revoked" in command("revoke", fleet.reveal())

    listed = {entry.pop("id"): entry for entry in json.loads(command("list", "-o", "json"))["tokens"]}
    for token, hours in ((fleet, 2), (swap, 24)):
        left = datetime.fromisoformat(listed[token.id].pop("expires")) - datetime.now(UTC)
        assert timedelta(hours=hours - 0.5) < left <= timedelta(hours=hours)
    labels = {"region": "north", "example.com/new": ""}
    assert listed[fleet.id] == {
        "state": "Revoked",
        "uses": 5,
        "used": 0,
        "node": None,
        "nodePrefix": "till-",
        "replace": False,
        "labels": labels,
        "dedicated": False,
        "noKubelet": False,
    }
    assert listed[swap.id] == {
        "state": "Valid",
        "uses": 1,
        "used": 0,
        "node": "till",
        "nodePrefix": None,
        "replace": True,
        "labels": {},
        "dedicated": True,
        "noKubelet": True,
    }
    rows = {line.split()[0]: line.split() for line in command("list").splitlines()}
    assert rows[swap.id][3:] == ["0/1", "till", "(replace)", "<none>", "dedicated,no-kubelet"]
    assert rows[fleet.id][4] == "till-*"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--replace", "needs --node"),
        ("--uses=0", "--uses"),
        ("--ttl=soon", "not a duration"),
        ("--node=Till", "not a valid Node name"),
        ("--node-prefix=", "cannot begin a Node name"),
        ("--node-prefix=till-*", "cannot begin a Node name"),
        ("--node-prefix=till- --node=till-1", "drop one of the two"),
        ("--label=region", "not KEY=VALUE"),
        ("--label=a=b,c=d", "not a valid value"),
        ("--label=a..b/c=d", "not a valid label key"),
        ("--label=a=b --label=a=c", "two values"),
        ("--label=kubernetes.io/hostname=safe", "set by the join"),
        ("revoke", "not understood"),
        ("revoke ../ca", "neither a token nor its id"),
        ("revoke aaaaaaaa", "no token aaaaaaaa"),
    ],
)
def test_a_wrong_token_command_is_one_line(installation, arguments, message):
    done = installation.cloudcore("token", *arguments.split(), check=False)
    assert done.returncode and not done.stdout and message in done.stderr and done.stderr.count("\n") == 1
