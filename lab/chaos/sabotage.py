"""Programs that are broken on purpose, to show that the checker can fail. The product has no such switch.

Each patch first reads what it replaces, so that it fails if the product has renamed that.
"""

import sys

from lab.site import EDGECORE, Cloudcore, Edge

_EARLY_ACK = """
import asyncio
from edgecore.agent.sync import StoreError, StoreSyncer
assert StoreSyncer._apply_batch
async def ack_then_commit(self, session, batch):
    commit = self._sync.prepare(batch)
    self._uplink.send(session, commit.ack)
    while True:
        try:
            return await self._commit(commit.changes)
        except StoreError:
            await asyncio.sleep(0.2)
StoreSyncer._apply_batch = ack_then_commit
"""

_NO_UID_CHECK = """
from msgspec.structs import replace
from edgecore.store import writer
class AnyUid(str):
    def __eq__(self, other): return True
    def __ne__(self, other): return False
original = writer.read_object
def read_object(db, key):
    stored = original(db, key)
    return stored and replace(stored, uid=AnyUid(stored.uid))
writer.read_object = read_object
"""

_DAMAGE_SPREADS = """
from edgecore.store import Store
original = Store.row
def row(self, key):
    return original(self, next((damaged for damaged in self.withheld if damaged.kind == key.kind), key))
Store.row = row
"""

_DAMAGE_DELETES = """
from edgecore.store import Store, Withheld
original = Store.row
def row(self, key):
    try:
        return original(self, key)
    except Withheld:
        return None
Store.row = row
"""

_TYPO_DELETES = """
from cloudcore.desired.node_view import NodeView
assert NodeView.is_retained
NodeView.is_retained = lambda self, key, uid: False
"""

_ANY_404_IS_GONE = """
from cloudcore.kube.errors import ApiError
assert ApiError.gone
ApiError.gone = property(lambda self: self.status == 404)
"""

_ONE_WAVE = """
from cloudcore.controllers.rollouts import progress
assert progress.assign_waves
progress.assign_waves = lambda waves, labels, taken: dict.fromkeys(labels, 1)
"""

SABOTAGES = {
    "early-ack": _EARLY_ACK,
    "no-uid-check": _NO_UID_CHECK,
    "damage-spreads": _DAMAGE_SPREADS,
    "damage-deletes": _DAMAGE_DELETES,
    "typo-deletes": _TYPO_DELETES,
    "any-404-is-gone": _ANY_404_IS_GONE,
    "one-wave": _ONE_WAVE,
}


def sabotage(process: Edge | Cloudcore, name: str) -> None:
    """Takes effect at each later start, if the sabotage is of that program."""
    package = "cloudcore" if isinstance(process, Cloudcore) else "edgecore"
    if f"from {package}." in SABOTAGES[name]:
        program = f"{SABOTAGES[name]}from {package}.cli import main\nmain()\n"
        process.command[: len(EDGECORE)] = [sys.executable, "-P", "-c", program]
