"""What kubetether asks of a broker, and what the generated configuration lets a client ask of Mosquitto."""

import math
import re
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path, PurePosixPath

import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec

from bus.access import BrokerAccess
from bus.address import parse_broker
from bus.client import MqttLogin, connect
from bus.tls import Credentials
from bus.topics import Topics
from cloudcore.cli.broker_config import DEFAULT_MEMORY_MIB
from cloudcore.trust.certificates import Authority, key_pem
from cloudcore.trust.mosquitto import CONFIG_NAME, BrokerOptions, FileOwner, write_folder
from lab.bench.fixture import random_text
from lab.bench.meters import resident_mebibytes
from lab.bench.simulated import MemoryStore, join_node
from lab.manifests import config_map, sync_policy
from lab.ports import LOOPBACK
from lab.servers.broker import Broker, open_config
from lab.servers.relay import Relay
from lab.waiting import eventually
from proto.limits import KIB, MAX_FRAME_BYTES, MIB
from proto.names import SHARDS, cloud_user
from support.wire_tap import tapped

CHART_VALUES = Path(__file__).parents[3] / "deploy/helm/kubetether/values.yaml"
FLEET = 5000
AUTHORITY = Authority.generate()
TOPICS = Topics("p" * 128)  # the longest prefix
ALL_SHARDS = [TOPICS.shard(shard) for shard in range(SHARDS)]
NODE = "n" * 32  # the longest id


def chart_memory_mib():
    limit = yaml.safe_load(CHART_VALUES.read_text())["mosquitto"]["resources"]["limits"]["memory"]
    return int(limit.removesuffix("Mi"))


def connected(url, credentials, filters=(), on_frame=lambda topic, frame: None):
    return connect(
        parse_broker(url), MqttLogin("test", lambda: credentials, BrokerAccess()), filters, on_frame
    )


def as_node(broker, name):
    key = ec.generate_private_key(ec.SECP256R1())
    credentials = Credentials(AUTHORITY.bundle, AUTHORITY.issue_node(name, key.public_key()), key_pem(key))
    return connected(broker.url, credentials, [TOPICS.down(name)])


@pytest.fixture
def generated(tmp_path):
    def config(port):
        owner = FileOwner(tmp_path.stat().st_uid, tmp_path.stat().st_gid)
        options = BrokerOptions(PurePosixPath(tmp_path), port, LOOPBACK, TOPICS, owner, DEFAULT_MEMORY_MIB)
        write_folder(tmp_path, options, AUTHORITY.issue_broker([LOOPBACK]))
        return (tmp_path / CONFIG_NAME).read_text()

    with Broker(tmp_path, config, scheme="mqtts") as broker:
        yield broker


@pytest.fixture
async def stalled_replica(generated):
    """The link of a replica that has stopped reading. `sizes` counts the frames that reach it later."""
    with Relay(generated.port) as link:
        link.sizes = Counter()
        url, credentials = f"mqtts://{LOOPBACK}:{link.port}", AUTHORITY.issue_cloud(cloud_user(0))
        async with connected(url, credentials, ALL_SHARDS, lambda _, frame: link.sizes.update([len(frame)])):
            link.stall()
            yield link


async def test_the_broker_gets_at_most_8_filters_in_a_packet(tmp_path):
    with Broker(tmp_path, lambda port: open_config(port) + "log_type all\n") as broker:
        async with connected(broker.url, None, ALL_SHARDS) as client:
            await client.set_subscriptions(ALL_SHARDS[:3])
        packets = re.findall(r"Received (\w*SUBSCRIBE) from(.*?)Sending \w*SUBACK", broker.log(), re.DOTALL)
    counts = [(kind, len(set(re.findall(r"/up/\d+/", lines)))) for kind, lines in packets]
    assert counts == [("SUBSCRIBE", 8)] * 4 + [("UNSUBSCRIBE", 8)] * 3 + [("UNSUBSCRIBE", 5)]


def test_the_default_memory_is_the_charts_limit():
    assert chart_memory_mib() == DEFAULT_MEMORY_MIB


async def test_a_subscriber_that_does_not_read_leaves_room_for_a_fleet(generated, stalled_replica):
    async with AsyncExitStack() as stack:
        empty_mib, sample = resident_mebibytes(generated), 100
        for number in range(sample):
            await stack.enter_async_context(as_node(generated, f"till-{number}"))
        fleet_mib = (resident_mebibytes(generated) - empty_mib) * FLEET / sample
    async with as_node(generated, NODE) as node:
        for _ in range(chart_memory_mib() * MIB // MAX_FRAME_BYTES):
            if not node.closed.is_set():
                node.send(TOPICS.up(NODE), bytes(MAX_FRAME_BYTES))
                await node.drain()
    assert resident_mebibytes(generated, peak=True) + fleet_mib < chart_memory_mib()
    generated.wait_for_log(f"{NODE} disconnected due to out of memory")

    stalled_replica.restore()
    await eventually(lambda: stalled_replica.sizes[MAX_FRAME_BYTES] > 100, "the queue to shrink")
    async with as_node(generated, NODE) as node:
        node.send(TOPICS.up(NODE), bytes(MAX_FRAME_BYTES - 1))
        await eventually(lambda: stalled_replica.sizes[MAX_FRAME_BYTES - 1], "a later frame")


async def test_a_replica_that_stalls_loses_none_of_two_frames_from_every_node(generated, stalled_replica):
    size_bytes = 4 * KIB  # too much for the sockets' buffers to hide a short queue
    async with as_node(generated, NODE) as node:
        for _ in range(2 * FLEET - 1):
            node.send(TOPICS.up(NODE), bytes(size_bytes))
            await node.drain()
        await node.publish_acked(TOPICS.up(NODE), bytes(size_bytes), 60)
    stalled_replica.restore()
    await eventually(lambda: stalled_replica.sizes[size_bytes] == 2 * FLEET, "every frame")


async def test_a_broadcast_under_a_cap_reaches_the_nodes_in_turns_and_once(make_site, start, tmp_path):
    rate, stores, sessions = 20, {f"till-{number}": MemoryStore() for number in range(8)}, []
    with make_site(open_broker=True, cloudcore_flags=[f"--max-publish-rate={rate}"]) as site:
        site.api.create(sync_policy("all"))
        for name, store in stores.items():
            agent = await join_node(name, site.cloud.url, site.installation.token, tmp_path, store)
            agent.uplink.session_opened.add(sessions.append)
            start(agent.run())

        async def deliver(manifest):
            site.api.create(manifest)
            name = manifest["metadata"]["name"]

            def has_it(store):
                return any(key.name == name for key, _ in store.object_versions("v1/ConfigMap"))

            await eventually(lambda: all(map(has_it, stores.values())), f"{name} on every node")

        await deliver(config_map("small", {}))
        started_at, opened = time.monotonic(), len(sessions)
        with tapped(site, [Topics().down("+")]) as tap:
            await deliver(config_map("large", {"text": random_text(200 * KIB)}))
        seconds = time.monotonic() - started_at
    assert len(sessions) == opened
    assert len(tap.received) <= rate * math.ceil(seconds)
    pieces = [(topic, len(frame)) for topic, frame in tap.received if len(frame) > KIB]
    assert len({topic for topic, _ in pieces[: 2 * len(stores)]}) == len(stores)
    assert sum(size for _, size in pieces) < len(stores) * 160 * KIB  # the text compresses to 150 KiB
