"""The link on real brokers: how it gets in, and what it says when it cannot."""

import asyncio
import logging
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from bus.access import BrokerAccess
from bus.address import parse_broker
from bus.client import MqttLogin, connect
from bus.link import BrokerLink
from bus.tls import Credentials
from cloudcore.trust.certificates import Authority, key_pem
from lab.ports import LOOPBACK, is_listening, reserved_port
from lab.process import Process
from lab.programs import program
from lab.servers import certificates
from lab.servers.broker import DEBIAN_MOSQUITTO, Broker, open_config
from lab.servers.proxy import HttpProxy
from lab.waiting import eventually, until_equal

OURS = Authority.generate()
THEIRS = certificates.LabAuthority()
NO_ACCESS = BrokerAccess()


def node_credentials(authority=OURS):
    key = ec.generate_private_key(ec.SECP256R1())
    return Credentials(OURS.bundle, authority.issue_node("till", key.public_key()), key_pem(key))


@asynccontextmanager
async def linked(
    url, access=NO_ACCESS, credentials=node_credentials, name="till", will=None, filters=("in",)
):
    frames, connections, refusals = [], [], []
    login = MqttLogin(name, credentials, access, will)
    link = BrokerLink(
        [parse_broker(url)], login, filters, lambda _, f: frames.append(f), lambda: connections.append(1)
    )
    link.frames, link.connections, link.refusals = frames, connections, refusals
    link.on_certificate_refused = lambda: refusals.append(1)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(link.run(lambda: None))
        yield link
        running.cancel()


async def assert_echoes(url, access=NO_ACCESS):
    async with linked(url, access) as link:
        await eventually(lambda: link.connected or "cannot" in link.problem)
        assert link.problem is None
        frames = [b"small", bytes(range(256)) * 350]
        for frame in frames:
            link.send("in", frame)
        await eventually(lambda: len(link.frames) == len(frames))
        assert link.frames == frames


async def problem_of(url, access=NO_ACCESS, credentials=node_credentials):
    async with linked(url, access, credentials) as link:
        await eventually(lambda: link.connected or "cannot" in link.problem)
        return link.problem, bool(link.refusals)


def tls_lines(folder, server, clients_ca=None):
    (folder / "server.pem").write_bytes(server.certificate + server.key)
    lines = f"certfile {folder}/server.pem\nkeyfile {folder}/server.pem\n"
    if clients_ca:
        (folder / "clients.crt").write_bytes(clients_ca)
        lines += f"cafile {folder}/clients.crt\nrequire_certificate true\n"
    return lines


def broker_with(folder, lines, **options):
    return Broker(folder, lambda port: open_config(port) + lines, **options)


def debian_mosquitto():
    if not DEBIAN_MOSQUITTO.exists():
        pytest.skip("WebSockets need Debian's mosquitto")
    return DEBIAN_MOSQUITTO


async def test_a_password_is_checked_and_a_wrong_one_named(tmp_path, caplog):
    tool = program("mosquitto").parent.parent / "bin/mosquitto_passwd"
    subprocess.run([tool, "-c", "-b", tmp_path / "passwords", "ann", "sésame"], check=True)
    config = f"password_file {tmp_path}/passwords\n"
    with Broker(tmp_path, lambda port: f"listener {port} {LOOPBACK}\n{config}") as broker:
        await assert_echoes(broker.url, BrokerAccess(username="ann", password="sésame".encode()))
        problem, over_certificate = await problem_of(broker.url, BrokerAccess(None, "ann", b"hunter2"))
        assert "refused the user name or password" in problem
        assert not over_certificate
        assert problem in caplog.text
        assert "hunter2" not in caplog.text
        assert "--broker-username" in (await problem_of(broker.url))[0]


async def test_a_foreign_ca_counts_if_given_or_if_the_system_trusts_it(tmp_path, monkeypatch):
    with broker_with(tmp_path, tls_lines(tmp_path, THEIRS.issue("broker")), scheme="mqtts") as broker:
        problem, over_certificate = await problem_of(broker.url)
        assert "certificate is not trusted" in problem
        assert "--broker-ca" in problem
        assert over_certificate
        await assert_echoes(broker.url, BrokerAccess(ca=THEIRS.certificate))
        (tmp_path / "system.crt").write_bytes(THEIRS.certificate)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.crt"))
        await assert_echoes(broker.url)
        assert "not trusted" in (await problem_of(broker.url, BrokerAccess(ca=OURS.bundle)))[0]


async def test_a_certificate_for_another_name_is_named(tmp_path):
    lines = tls_lines(tmp_path, OURS.issue_broker(["elsewhere.test"]))
    with broker_with(tmp_path, lines, scheme="mqtts") as broker:
        assert "broker-config --host" in (await problem_of(broker.url))[0]


async def test_a_refused_client_certificate_is_named_every_time(tmp_path):
    lines = tls_lines(tmp_path, OURS.issue_broker([LOOPBACK]), THEIRS.certificate)
    with broker_with(tmp_path, lines, scheme="mqtts") as broker:
        for _ in range(20):  # the alert races with our first write
            problem, over_certificate = await problem_of(broker.url)
            assert "the broker refused our certificate" in problem
            assert over_certificate
        certificate, key = THEIRS.issue("till")
        await assert_echoes(broker.url, BrokerAccess(certificate=certificate, key=key))


async def test_reconnect_takes_new_credentials_and_leaves_no_will_or_warning(tmp_path, caplog):
    lines = tls_lines(tmp_path, OURS.issue_broker([LOOPBACK]), OURS.bundle)
    issued = [node_credentials(Authority.generate())]
    with broker_with(tmp_path, lines, scheme="mqtts") as broker:
        async with (
            linked(broker.url, credentials=lambda: issued[-1], will=("in", b"will")) as link,
            linked(broker.url, name="observer") as observer,
        ):
            await eventually(lambda: link.refusals and observer.connected)
            issued.append(node_credentials())
            link.reconnect()
            await eventually(lambda: link.connected)
            caplog.clear()
            link.reconnect()
            await eventually(lambda: len(link.connections) == 2)
            began = asyncio.get_running_loop().time()
            link.suspend(0.5)
            await eventually(lambda: len(link.connections) == 3)
            assert asyncio.get_running_loop().time() - began >= 0.49
            link.send("in", b"after")
            await eventually(lambda: observer.frames)
            assert observer.frames == [b"after"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("scheme", ["ws", "wss"])
async def test_websockets_work_directly_and_through_a_proxy(tmp_path, scheme):
    lines = tls_lines(tmp_path, OURS.issue_broker([LOOPBACK, "broker.test"])) if scheme == "wss" else ""
    # This Mosquitto binds a WebSocket listener to an address only when it is told the family.
    lines += "protocol websockets\nsocket_domain ipv4\n"
    plain = f"listener 0 {tmp_path}/socket\n"  # and it does not start on such a listener alone
    with (
        broker_with(tmp_path, lines + plain, scheme=scheme, binary=debian_mosquitto()) as broker,
        HttpProxy() as proxy,
    ):
        await assert_echoes(broker.url)
        await assert_echoes(f"{scheme}://broker.test:{broker.port}", BrokerAccess(proxy=proxy.url))


async def test_a_full_websocket_loses_nothing(tmp_path):
    frames = [bytes([n]) * 90_000 for n in range(100)]
    with reserved_port() as plain:
        lines = f"protocol websockets\nsocket_domain ipv4\nlistener {plain} {LOOPBACK}\n"
        with broker_with(tmp_path, lines, scheme="ws", binary=debian_mosquitto()) as broker:
            await eventually(lambda: is_listening(plain))
            async with (
                linked(broker.url, filters=["nothing"]) as link,
                linked(f"mqtt://{LOOPBACK}:{plain}", name="observer") as observer,
            ):
                await eventually(lambda: link.connected and observer.connected)
                broker.pause()
                for frame in frames:
                    link.send("in", frame)
                await asyncio.sleep(0)  # the turn in which the socket fills
                broker.resume()
                await eventually(lambda: len(observer.frames) == len(frames))
                assert observer.frames == frames


async def test_the_environment_names_the_proxy_and_its_faults_are_told_apart(broker, monkeypatch, caplog):
    url = f"mqtt://broker.test:{broker.port}"
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    with HttpProxy(("ann", "p@ss:hunter2")) as proxy, reserved_port() as closed:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        await assert_echoes(url)
        assert proxy.requests == [f"CONNECT broker.test:{broker.port}"]
        for chosen, said in {
            f"{LOOPBACK}:{proxy.port}": "wants a login (HTTP 407)",
            f"http://ann:hunter2@{LOOPBACK}:{proxy.port}": "refused the login (HTTP 407)",
            f"http://ann:hunter2@{LOOPBACK}:{closed}": "cannot reach the proxy",
            f"http://{LOOPBACK}:{broker.port}": "did not answer",
        }.items():
            problem, _ = await problem_of(url, BrokerAccess(proxy=chosen))
            assert said in problem
            assert "hunter2" not in problem + caplog.text
        assert "(HTTP 502)" in (await problem_of(f"mqtt://broker.test:{closed}"))[0]


async def test_tinyproxy_carries_the_link(broker, tmp_path):
    if not (tinyproxy := shutil.which("tinyproxy")):
        pytest.skip("it needs Debian's tinyproxy-bin")
    with reserved_port() as port:
        config = tmp_path / "tinyproxy.conf"
        config.write_text(
            f"Port {port}\nListen {LOOPBACK}\nBasicAuth ann sesame\nConnectPort {broker.port}\n"
        )
        with Process([tinyproxy, "-d", "-c", config], tmp_path / "tinyproxy.log"):
            await eventually(lambda: is_listening(port))
            right, wrong = (BrokerAccess(proxy=f"ann:{word}@{LOOPBACK}:{port}") for word in ("sesame", "no"))
            await assert_echoes(broker.url, right)
            assert "refused the login" in (await problem_of(broker.url, wrong))[0]
            assert "does not allow" in (await problem_of(f"mqtt://{LOOPBACK}:{port}", right))[0]


@pytest.mark.parametrize(
    ("acl", "said"),
    [
        ("topic write out\ntopic read in\n", None),
        ("topic readwrite #\n", None),
        ("topic read in\n", "denies publishing to out"),
        ("topic write #\n", "denies reading in"),
    ],
)
async def test_only_a_denial_is_blamed_on_the_acl(tmp_path, caplog, monkeypatch, acl, said):
    monkeypatch.setattr("bus.link._RECHECK_SECONDS", 0.2)
    (tmp_path / "acl").write_text(acl)
    with broker_with(tmp_path, f"acl_file {tmp_path}/acl\n") as broker:
        async with linked(broker.url) as link:
            await eventually(lambda: link.connected)
            found = await link.diagnose("out", "in")
            assert link.problem == found
            assert not link.frames
            if said is None:
                assert found is await link.diagnose("out", "in") is None
                assert len(link.connections) == 2
                await link.leave_mqtt5()
                assert (len(link.connections), link.connected, link._client.mqtt5) == (3, True, False)
                return
            assert said in found
            assert caplog.text.count(said) == 1
            (tmp_path / "acl").write_text("topic readwrite #\n")
            broker.restart()
            await eventually(lambda: len(link.connections) == 3 and link.problem is None)


async def test_an_exception_from_the_frame_handler_is_logged_and_keeps_the_connection(broker, caplog):
    received = []

    def on_frame(_, frame):
        received.append(frame)
        if frame == b"first":
            raise KeyError("a bug")

    login = MqttLogin("till", node_credentials, NO_ACCESS)
    async with connect(parse_broker(broker.url), login, ["in"], on_frame) as client:
        for frame in (b"first", b"second"):
            client.send("in", frame)
        await eventually(lambda: len(received) == 2 or client.closed.is_set())
        assert received == [b"first", b"second"] and not client.closed.is_set()
    assert "internal error in the handler of a frame: KeyError: 'a bug'" in caplog.text
    caplog.clear()


async def test_a_broker_that_does_not_answer_a_ping_is_dropped_as_silent(tmp_path):
    login = MqttLogin("till", node_credentials, NO_ACCESS)
    with Broker(tmp_path) as broker:
        async with connect(parse_broker(broker.url), login, ["in"], print) as client:
            broker.pause()
            client.ping(0.05)
            failure = await client.ended()
        broker.resume()
    assert str(failure) == "it has gone silent"


async def test_a_backlog_is_read_in_few_turns_of_the_loop(tmp_path):
    with Broker(tmp_path) as broker:
        async with linked(broker.url) as link:
            await eventually(lambda: link.connected)
            for _ in range(100):
                link.send("in", b"x")
            link._client._write()
            sock = link._client._tcp
            # This blocks the loop, as a busy turn does.
            until_equal(lambda: len(sock.recv(4096, socket.MSG_PEEK)), 700, "the echoes' bytes")
            for _ in range(5):
                await asyncio.sleep(0)
            assert len(link.frames) == 100
