"""A relay from an edge's loopback to the broker, which the tour cuts from another container.

They talk through two files in the edge's data folder, so the tour needs no Docker socket and the edge no
open port. While ASKED exists the relay carries nothing, and it makes BEGUN once every connection is gone.
"""

import asyncio
from contextlib import suppress
from pathlib import Path

from lab.ports import LOOPBACK

ASKED = "outage.asked"
BEGUN = "outage.begun"
PORT = 8883
POLL_SECONDS = 0.2


async def serve(folder: Path) -> None:
    asked, begun = folder / ASKED, folder / BEGUN
    asked.unlink(missing_ok=True)
    while True:
        begun.unlink(missing_ok=True)
        await _relay_until(asked)
        begun.touch()
        while asked.exists():
            await asyncio.sleep(POLL_SECONDS)


async def _relay_until(asked: Path) -> None:
    carried: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not server.is_serving():
            writer.transport.abort()
            return
        task = connections.create_task(_carry(reader, writer), name="link connection")
        carried.add(task)
        task.add_done_callback(carried.discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async with asyncio.TaskGroup() as connections:
        server = await asyncio.start_server(accept, LOOPBACK, PORT, start_serving=False)
        await server.start_serving()
        while not asked.exists():
            await asyncio.sleep(POLL_SECONDS)
        server.close()
        for task in carried:
            task.cancel()


async def _carry(near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection("broker", PORT)
        await asyncio.gather(_pump(near_reader, far_writer), _pump(far_reader, near_writer))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()


if __name__ == "__main__":
    asyncio.run(serve(Path("/var/lib/kubetether")))
