import asyncio

from cloudcore.images.shared_work import SharedWork


async def test_the_caller_that_began_the_work_may_leave():
    shared, runs, may_end = SharedWork(), [], asyncio.Event()

    async def work():
        runs.append(1)
        await may_end.wait()
        return "done"

    first, second = (asyncio.create_task(shared.result("key", work)) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    await asyncio.wait([first])
    may_end.set()
    assert (await second, runs) == ("done", [1])
    assert not shared.is_running("key")
