import socket
import time
from contextlib import ExitStack

import pytest

from lab.ports import LOOPBACK, reserved_port
from lab.servers.relay import RateLimitedRelay, Relay, SlowRelay


@pytest.fixture
def link():
    """A relay, and a function that opens a connection through it and returns both ends."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        server.settimeout(30)
        relay = stack.enter_context(Relay(server.getsockname()[1]))

        def connect():
            near = stack.enter_context(socket.create_connection((LOOPBACK, relay.port), timeout=30))
            far = stack.enter_context(server.accept()[0])
            far.settimeout(30)
            return near, far

        yield relay, connect


def test_it_counts_payload_each_way(link):
    relay, connect = link
    near, far = connect()
    near.sendall(b"hello")
    assert far.recv(100) == b"hello"
    far.sendall(b"hi")
    assert near.recv(100) == b"hi"
    assert (relay.bytes_up, relay.bytes_down) == (5, 2)


def test_a_cut_ends_both_sides_and_lets_new_connections_through(link):
    relay, connect = link
    near, far = connect()
    relay.cut()
    assert (near.recv(1), far.recv(1)) == (b"", b"")
    connect()


def test_it_refuses_until_restored(link):
    relay, connect = link
    near, _ = connect()
    relay.refuse()
    assert near.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        connect()
    relay.restore()
    connect()


def test_a_stall_hides_bytes_and_closes_until_restored(link):
    relay, connect = link
    near, far = connect()
    relay.stall()
    near.sendall(b"late")
    near.close()
    far.settimeout(0.2)
    with pytest.raises(TimeoutError):
        far.recv(100)

    relay.restore()
    far.settimeout(30)
    assert far.recv(100) == b"late"
    assert far.recv(100) == b""


def test_a_reserved_port_is_not_given_out_twice(monkeypatch):
    with reserved_port() as taken:
        with reserved_port() as free:
            pass
        monkeypatch.setattr("random.SystemRandom.sample", lambda *_: [taken, free])
        with reserved_port() as port:
            assert port == free


def test_a_slow_relay_takes_its_time_and_loses_only_whole_messages():
    def publish(number):
        return b"\x32\xcd\x01\x00\x01t" + number.to_bytes(2) + bytes(200)

    ping, shape = b"\xc0\x00", {"bits_per_second": 200_000, "round_trip_seconds": 0.2, "loss": 0.3, "seed": 1}
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        SlowRelay(server.getsockname()[1], **shape) as relay,
        socket.create_connection((LOOPBACK, relay.port), timeout=30) as near,
        server.accept()[0] as far,
        near.makefile("rb") as answers,
    ):
        far.settimeout(30)
        started, sent, arrived = time.monotonic(), b"".join(map(publish, range(30))) + ping, b""
        near.sendall(sent)
        while not arrived.endswith(ping):
            arrived += far.recv(65536)
        assert time.monotonic() - started >= len(sent) * 8 / 200_000 + 0.1
        lost = [number for number in range(30) if publish(number) not in arrived]
        assert 0 < len(lost) == relay.messages_lost < relay.messages == 30
        assert arrived == b"".join(publish(number) for number in range(30) if number not in lost) + ping
        assert answers.read(4 * len(lost)) == b"".join(b"\x40\x02" + number.to_bytes(2) for number in lost)


@pytest.mark.parametrize("up", [True, False], ids=["up", "down"])
def test_a_rate_limit_holds_the_sender_back_and_can_be_lifted(up):
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        RateLimitedRelay(server.getsockname()[1], 80_000) as relay,
        socket.create_connection((LOOPBACK, relay.port), timeout=30) as near,
        server.accept()[0] as far,
    ):
        sender, receiver = (near, far) if up else (far, near)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        sender.settimeout(0.2)
        receiver.settimeout(30)
        started = time.monotonic()
        with pytest.raises(TimeoutError):
            sender.sendall(bytes(100_000))
        assert 0 < relay.bytes_total <= 10_000 * (time.monotonic() - started + 0.02)

        relay.bits_per_second = 1e9
        sender.settimeout(30)
        sender.sendall(bytes(400_000))  # 40 s at the first rate
        sender.shutdown(socket.SHUT_WR)
        with receiver.makefile("rb") as arrived:
            assert len(arrived.read()) == (relay.bytes_up if up else relay.bytes_down) > 400_000
