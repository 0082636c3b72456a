"""Maps a node's name to its id and shard. A change would cut off deployed devices, so test vectors fix both."""

import base64
import hashlib
import re
from functools import lru_cache

SHARDS = 32

# The name in cloudcore's certificates. No node id contains a dot, so no node can have this name.
CLOUD_NAME = "cloudcore.kubetether.internal"

# An id is in the topic of every heartbeat, so it is kept well short of a CN's 64 characters.
_MAX_ID_LENGTH = 32
_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_NODE_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_NODE_ID = re.compile(rf"[a-z0-9-]{{1,{_MAX_ID_LENGTH}}}")


def cloud_user(replica: int) -> str:
    """A replica's user name on the broker.

    Each replica needs its own, as a broker may use it as the client id.
    """
    return f"cloudcore.{replica}"


def is_node_name(name: str) -> bool:
    return len(name) <= 253 and _NODE_NAME.fullmatch(name) is not None


def is_node_id(text: str) -> bool:
    return _NODE_ID.fullmatch(text) is not None


@lru_cache(maxsize=1 << 14)
def node_id(name: str) -> str:
    """A short name without dots is its own id. Any other gets a hash after `--`, which no such id contains."""
    if is_node_id(name) and "--" not in name:
        return name
    digest = base64.b32encode(hashlib.sha256(name.encode()).digest()).decode().lower()
    return f"{name[:8].replace('.', '-')}--{digest[:22]}"


@lru_cache(maxsize=1 << 14)  # called for every frame
def shard_of(node_id: str) -> int:
    return hashlib.sha256(node_id.encode()).digest()[0] % SHARDS


@lru_cache(maxsize=1 << 14)
def shard_of_name(name: str) -> int:
    return shard_of(node_id(name))
