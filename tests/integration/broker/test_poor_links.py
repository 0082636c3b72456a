"""The broker connection on links that are reset, slow or metered."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from bus.access import BrokerAccess
from bus.address import parse_broker
from bus.client import MqttLogin, connect
from bus.failures import BrokerError
from bus.link import _RECHECK_SECONDS, BrokerLink
from bus.tls import Credentials
from cloudcore.trust.certificates import Authority
from kubetether.waiting import wait_at_most
from lab.ports import LOOPBACK
from lab.servers.broker import Broker, open_config
from lab.servers.certificates import LabAuthority
from lab.servers.relay import RateLimitedRelay, Relay
from lab.waiting import eventually

CA = Authority.generate()
CLIENTS = LabAuthority()
LOGIN = MqttLogin("till", lambda: Credentials(CA.bundle, *CLIENTS.issue("till")), BrokerAccess(ca=CA.bundle))


def address(port, scheme="mqtt"):
    return parse_broker(f"{scheme}://{LOOPBACK}:{port}")


def mutual_tls_broker(folder):
    server = CA.issue_broker([LOOPBACK])
    (folder / "server.pem").write_bytes(server.certificate + server.key)
    (folder / "clients.crt").write_bytes(CLIENTS.certificate)
    lines = f"certfile {folder}/server.pem\nkeyfile {folder}/server.pem\n"
    lines += f"cafile {folder}/clients.crt\nrequire_certificate true\n"
    return Broker(folder, lambda port: open_config(port) + lines, scheme="mqtts")


@asynccontextmanager
async def running_link(port):
    """Yields a queue that gets an entry for each connection."""
    connections = asyncio.Queue()
    link = BrokerLink([address(port)], LOGIN, ["in"], print, lambda: connections.put_nowait(None))
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(link.run(lambda: None))
        yield connections
        running.cancel()


async def test_brief_connections_are_backed_off_from_until_one_lasts_a_few_seconds(broker, monkeypatch):
    waits = []

    async def skip_retry_wait(event, seconds):
        if seconds == _RECHECK_SECONDS:  # the wait for the connection to end
            return await wait_at_most(event, seconds)
        waits.append(seconds)
        return False

    monkeypatch.setattr("bus.link.wait_at_most", skip_retry_wait)
    with Relay(broker.port) as relay:
        async with running_link(relay.port) as connections:
            await connections.get()
            for lifetime_seconds in [0] * 8 + [3]:
                await asyncio.sleep(lifetime_seconds)
                relay.cut()
                await connections.get()
    assert waits[-2] > 10
    assert waits[-1] <= 0.2


async def test_mutual_tls_connects_at_2400_bits_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr("bus.liveness._SILENT_SECONDS", 7)  # less than the whole handshake takes
    with mutual_tls_broker(tmp_path) as broker, RateLimitedRelay(broker.port, 2400) as relay:
        async with connect(address(relay.port, "mqtts"), LOGIN, ["in"], print) as client:
            assert client.filters == ["in"]
    assert relay.bytes_total * 8 / 2400 > 8


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts"])
async def test_a_broker_that_is_silent_from_the_start_is_given_up_on(broker, monkeypatch, scheme):
    monkeypatch.setattr("bus.liveness._SILENT_SECONDS", 0.2)
    monkeypatch.setattr("bus.liveness._CHECK_SECONDS", 0.1)
    with Relay(broker.port) as relay, pytest.raises(BrokerError, match="did not answer"):
        relay.stall()
        async with asyncio.timeout(30), connect(address(relay.port, scheme), LOGIN, ["in"], print):
            pass


async def test_heartbeats_replace_pings_and_an_unanswered_ping_ends_the_connection(tmp_path):
    login = LOGIN._replace(keepalive_seconds=2)
    with Broker(tmp_path, lambda port: open_config(port) + "log_type all\n") as broker:
        async with connect(address(broker.port), login, ["in"], print) as client:
            for _ in range(3):
                client.send("in", b"heartbeat")
                await asyncio.sleep(1)
            assert "k2)" in broker.log() and "PINGREQ" not in broker.log()
            await eventually(lambda: "PINGRESP" in broker.log(), "a ping on the idle connection")
            broker.pause()
            assert str(await client.ended()) == "it has gone silent"
        broker.resume()


async def test_a_frame_that_takes_several_keep_alive_periods_arrives(broker):
    login, frames = LOGIN._replace(keepalive_seconds=2), []
    with RateLimitedRelay(broker.port, 32_000) as relay:
        async with (
            connect(address(relay.port), login, ["in"], lambda _, frame: frames.append(frame)) as client,
            connect(address(broker.port), LOGIN._replace(client_id="cloud"), [], print) as sender,
        ):
            sender.send("in", bytes(22_000))
            await eventually(lambda: frames or client.closed.is_set())
    assert frames == [bytes(22_000)]
