"""Writes Mosquitto's configuration folder: mutual TLS on our CA, and an ACL that needs no entry for each node.

A certificate's CN is both the user name and the client id, so a node can neither use another's topics nor
disconnect it from the broker. The folder never holds the CA's key, and the broker's own key opens no session.
"""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bus.tls import Credentials
from bus.topics import Topics
from kubetether.files import write_private
from proto.limits import KIB, MAX_FRAME_BYTES, MIB
from proto.names import SHARDS, cloud_user

CONFIG_NAME = "mosquitto.conf"

_HEADING = "# Written by `cloudcore broker-config`, which replaces this file each time."
_MAX_PACKET_BYTES = MAX_FRAME_BYTES + KIB  # with the topic
_MAX_QUEUED_PACKETS = 10_000  # two from each of 5,000 nodes
# Mosquitto's limit counts neither OpenSSL's memory, 27 KiB for each connection, nor the kernel's buffers.
_HEAP_SHARE = 0.5


class FileOwner(NamedTuple):
    uid: int
    gid: int
    name: str | None = None  # the user that Mosquitto switches to if root starts it; by default `mosquitto`


class BrokerOptions(NamedTuple):
    folder_in_broker: PurePosixPath
    port: int
    bind: str | None
    topics: Topics
    owner: FileOwner
    memory_mib: int


def write_folder(folder: Path, setup: BrokerOptions, credentials: Credentials) -> None:
    """Only the owner may read the files. Raises OSError."""
    files = {
        "broker.key": credentials.key,
        "broker.crt": credentials.certificate,
        "ca.crt": credentials.bundle,
        "acl": _acl(setup.topics).encode(),
        CONFIG_NAME: _config(setup).encode(),  # last, so that the other files exist once this one does
    }
    for name, content in files.items():
        write_private(folder / name, content)
        if setup.owner.uid != os.geteuid():
            os.chown(folder / name, setup.owner.uid, setup.owner.gid, follow_symlinks=False)


def _config(setup: BrokerOptions) -> str:
    folder = setup.folder_in_broker
    user = f"user {setup.owner.name}\n" if setup.owner.name else ""
    return f"""{_HEADING}
{user}allow_anonymous false
acl_file {folder / "acl"}

# The two ends repair what is lost, so the broker keeps nothing.
retain_available false
max_packet_size {_MAX_PACKET_BYTES}
# One connection carries the frames of a whole fleet to cloudcore. The default drops them at 1,000.
max_queued_messages {_MAX_QUEUED_PACKETS}
# This binds only a client that subscribes at QoS 1 or 2.
max_queued_bytes {64 * MIB}
# For all queues together. The rest of --memory-mib {setup.memory_mib} is for TLS and the sockets.
memory_limit {int(setup.memory_mib * MIB * _HEAP_SHARE)}
set_tcp_nodelay true

listener {setup.port}{f" {setup.bind}" if setup.bind else ""}
tls_version tlsv1.3
cafile {folder / "ca.crt"}
certfile {folder / "broker.crt"}
keyfile {folder / "broker.key"}
require_certificate true
use_identity_as_username true
use_username_as_clientid true
"""


def _acl(topics: Topics) -> str:
    # A pattern cannot compute a node's shard. cloudcore drops what arrives under any other.
    up, down = f"{topics.prefix}/up/+", f"{topics.prefix}/down"
    nodes = f"{_HEADING}\n\n# A node, by the name in its certificate.\npattern write {up}/%u\npattern read {down}/%u\n"
    replicas = (f"\nuser {cloud_user(n)}\ntopic read {up}/+\ntopic write {down}/+\n" for n in range(SHARDS))
    return nodes + "".join(replicas)
