"""What this node holds, in one SQLite file. docs/store.md describes it."""

from edgecore.store.errors import Expired, StoreCorrupt, StoreError
from edgecore.store.store import Store, open_store

__all__ = ["Expired", "Store", "StoreCorrupt", "StoreError", "open_store"]
