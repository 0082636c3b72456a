import asyncio
import selectors
from collections import Counter

import pytest

from cloudcore.hub.publish_limiter import PublishLimiter
from proto.transport.frames import NO_SESSION, Frame, FrameType

RESET = Frame(FrameType.RESET, NO_SESSION).encode()
ACCEPT = Frame(FrameType.ACCEPT, NO_SESSION).encode()


def sealed(number=0):
    return Frame(FrameType.SEALED, NO_SESSION, number.to_bytes(24)).encode()


class SkippingSelector(selectors.SelectSelector):
    """Moves a clock instead of waiting, in whole milliseconds as a real loop does."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout and max(timeout, 0.001)
        return []


def simulate(rate, seconds, *senders, accepts=lambda node: True):
    """Runs each sender with one limiter, and returns the time, node and frame of each publish."""
    selector, sent = SkippingSelector(), []

    def new_loop():
        loop = asyncio.SelectorEventLoop(selector)
        loop.time = lambda: selector.now
        return loop

    def send(node, frame):
        if accepts(node):
            sent.append((selector.now, node, frame))
        return accepts(node)

    async def run():
        limiter = PublishLimiter(rate, send)
        tasks = [asyncio.create_task(sender(limiter)) for sender in (PublishLimiter.run, *senders)]
        await asyncio.sleep(seconds)
        assert not any(task.done() and task.exception() for task in tasks)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(run())
    return sent


async def sessions(limiter):
    while True:
        await limiter.session_turn()
        limiter.publish("session", sealed())


async def handshakes(limiter):
    while True:
        await limiter.spare_turn()
        limiter.publish("handshake", ACCEPT)


async def announcements(limiter):
    for number in range(5000):
        limiter.publish(f"till-{number}", RESET)


async def bursts(limiter):
    while True:
        await asyncio.sleep(2.5)
        for number in range(200):
            limiter.publish("burst", sealed(number))


@pytest.mark.parametrize("rate", [1, 7, 100, 2000])
@pytest.mark.parametrize("senders", [[bursts], [sessions, handshakes, announcements, bursts]])
def test_no_second_has_more_publishes_than_the_rate(rate, senders):
    times = [at for at, _, _ in simulate(rate, 30 if len(senders) == 1 else 4, *senders)]
    assert min(later - at for at, later in zip(times, times[rate:], strict=False)) > 1


@pytest.mark.parametrize("sender", [sessions, handshakes, announcements])
def test_a_sender_alone_gets_nine_tenths_of_the_rate(sender):
    assert len(simulate(100, 10, sender)) >= 900


def test_sessions_keep_most_of_the_rate_and_starve_nobody():
    sent = simulate(100, 10, sessions, handshakes, announcements)
    counts = Counter(node.partition("-")[0] for _, node, _ in sent)
    assert counts["session"] >= 640
    assert min(counts["handshake"], counts["till"]) >= 90


def test_frames_beyond_a_turn_keep_their_order_and_hold_back_the_next_turn():
    async def several_in_a_turn(limiter):
        for turn in range(3):
            await limiter.session_turn()
            for number in range(5):
                limiter.publish("till", sealed(5 * turn + number))

    assert [frame for _, _, frame in simulate(10, 5, several_in_a_turn)] == list(map(sealed, range(15)))


def test_a_node_gets_one_reset_for_many_and_none_after_a_newer_frame():
    async def reset_often(limiter):
        for _ in range(100):
            limiter.publish("lost", RESET)
            limiter.publish("back", RESET)
        limiter.publish("back", ACCEPT)

    assert [one[1:] for one in simulate(10, 5, reset_often)] == [("back", ACCEPT), ("lost", RESET)]


def test_frames_for_a_shard_that_has_moved_delay_no_others():
    sent = simulate(10, 1, announcements, accepts=lambda node: node == "till-4999")
    assert [one[:2] for one in sent] == [(0, "till-4999")]


def test_a_reserved_publish_counts():
    async def probe_then_send(limiter):
        await limiter.reserve()
        limiter.publish("till", sealed())

    assert [at > 1 for at, _, _ in simulate(1, 5, probe_then_send)] == [True]
