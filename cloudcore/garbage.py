"""Keeps the garbage collector's pauses short, however large the fleet.

A full collection visits all state of all nodes, and Python starts one when many objects are allocated, which is
when cloudcore is busiest. So what survives the young collections is frozen. It is still freed when its last
reference goes. Only a frozen reference cycle needs a full collection, so one runs when memory has grown.
"""

import asyncio
import gc
import sys

_CHECK_SECONDS = 3600
_GROWTH = 1.25  # since the last full collection, as in Python's own rule


async def manage_garbage() -> None:
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], 1)
    gc.callbacks.append(_freeze_survivors)
    try:
        blocks = 0  # so it starts with one, which frees a replica that has lost its Lease
        while True:
            if sys.getallocatedblocks() >= _GROWTH * blocks:
                gc.unfreeze()
                gc.collect()
                blocks = sys.getallocatedblocks()
            await asyncio.sleep(_CHECK_SECONDS)
    finally:
        gc.callbacks.remove(_freeze_survivors)
        gc.set_threshold(*thresholds)


def _freeze_survivors(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] > 0:
        gc.freeze()
