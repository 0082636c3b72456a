"""The window of a session whose peer acks at once. tests/unit/lab/simulation has it on slow links."""

import pytest

from lab.simulation.fakes import CountingCipher
from proto.capabilities import CURRENT_TERMS
from proto.limits import KIB
from proto.messages import Reply
from proto.transport.frames import parse
from proto.transport.session import Session
from proto.transport.window import SendWindow


@pytest.mark.parametrize("turn_seconds", [0.1, 2])
def test_a_sender_with_one_piece_in_each_turn_needs_few_turns(turn_seconds):
    cloud, edge = (Session(bytes(8), CountingCipher(), bytes(32), 0, cloud=one) for one in (True, False))
    for session in (cloud, edge):
        session.use(CURRENT_TERMS)
    cloud.send(Reply(1, 200, bytes(500_000)))
    received = []
    for turn in range(12):
        now = turn * turn_seconds
        for frame in cloud.poll_one_piece(now):
            received += edge.receive(parse(frame), now + 0.01)
        edge.pieces.probe(now)
        for frame in edge.poll(now + 0.01):
            cloud.receive(parse(frame), now + 0.02)
    assert len(received) == 1


def test_a_peer_whose_clock_stood_still_does_not_get_a_longer_queue():
    window = SendWindow()
    window.on_peer_clock(0.05, 0)
    window.on_peer_clock(30.05, 40)
    window.on_ack(100, 0.1, 0.1, 40, is_full=False)
    window.on_peer_clock(30.05, 42)
    window.on_ack(16 * KIB, 2, 2, 42, is_full=True)
    assert window.size_bytes == 4 * KIB
