import asyncio
import gc
import weakref

import pytest

from bus.timer import DeadlineTimer
from lab.waiting import eventually


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_closed_timer_releases_its_owner_and_cannot_be_set(no_collector):
    class Owner:
        def __init__(self):
            self.timer = DeadlineTimer(self.ring)

        def ring(self):
            rung.append(self)

    async def main():
        owner, later = Owner(), asyncio.Event()
        timer, alive = owner.timer, weakref.ref(owner)
        timer.set(0)
        timer.close()
        timer.set(0)
        del owner
        assert alive() is None
        DeadlineTimer(later.set).set(0)
        await later.wait()

    rung = []
    asyncio.run(main())
    assert not rung


async def test_timers_with_one_deadline_fire_after_it_whatever_happens_to_the_others():
    loop, rung, errors, done = asyncio.get_running_loop(), [], [], asyncio.Event()
    loop.set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
    at = loop.time() + 0.02
    failing, cancelled, moved, kept = timers = [
        DeadlineTimer(lambda: 1 / 0),
        *(
            DeadlineTimer(lambda name=name: rung.append((name, loop.time())))
            for name in ("cancelled", "moved", "kept")
        ),
    ]
    for timer in timers:
        timer.set(at)
    cancelled.cancel()
    moved.set(at - 0.01)
    kept.set(at + 3600)
    DeadlineTimer(done.set).set(at + 0.01)
    await done.wait()
    assert [name for name, _ in rung] == ["moved", "kept"] and errors == [ZeroDivisionError]
    assert rung[0][1] >= at - 0.01 and rung[1][1] >= at
    failing.set(0)  # a timer that has fired can be set again
    await eventually(lambda: len(errors) == 2)
