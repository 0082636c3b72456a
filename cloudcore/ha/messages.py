"""The messages of the replica link, in MessagePack. An empty message is a heartbeat.

Unknown fields are ignored. A change that an older replica must not ignore needs a new version in `LINK_PATH`.
"""

import msgspec

from cloudcore.ha.policy_counts import PolicyCounts
from proto.items import Item, Key
from proto.messages import Report
from proto.work.prepull import KEEP_KIND, PULL_KIND
from proto.work.runs import RUN_KIND, SCRIPT_KIND

LINK_PATH = "/v1/bridge"  # the route and the field names are released, so they stay
WORK_KINDS = frozenset({PULL_KIND, KEEP_KIND, SCRIPT_KIND, RUN_KIND})  # all that the leader replicates


class RevisionReport(msgspec.Struct, frozen=True, array_like=True):
    """Where a node stands in one EdgeRollout."""

    revision: int  # the one that its replica sends it
    on_disk: bool
    refusal: str  # why one of the objects cannot reach it
    has_kubelet: bool  # that is alive
    refreshes_volumes: bool
    answered_probes: int = 0  # a count that grows when the node answers one of `ToFollower.probes`
    rules_hash: str = ""  # of the stored state that its replica has loaded


class Presence(msgspec.Struct, frozen=True, array_like=True):
    connected: bool
    store_id: str
    revisions: dict[str, RevisionReport] = {}  # by the rollout's UID
    images_over_link: bool = False


class Placement(msgspec.Struct, frozen=True, array_like=True):
    """One item that a node is to hold."""

    key: Key
    owner: str
    needs: tuple[Key, ...]  # the node must store these no later than the item


class ToLeader(msgspec.Struct, omit_defaults=True):
    """What has changed at a replica. The first messages of a connection carry everything."""

    reports: list[tuple[str, Report]] = []
    shards: frozenset[int] | None = None
    nodes: dict[str, Presence | None] = {}
    shares: dict[str, PolicyCounts | None] = {}  # the policy counts, by the policy's UID
    question: int = 0  # a barrier: the leader sends all planned work, and then this number as `answer`


class WorkUpdate(msgspec.Struct, omit_defaults=True):
    frozen: frozenset[str]  # the kinds that the leader has not loaded
    snapshot: bool = False  # whatever a snapshot does not name is gone
    items: list[Item] = []
    gone: list[Key] = []
    nodes: dict[str, list[Placement]] = {}  # the complete placements of each node that is named


class ToFollower(msgspec.Struct, omit_defaults=True):
    work: WorkUpdate | None = None
    errors: list[tuple[str, str]] = []  # (node, text) pairs; each becomes that node's last error
    answer: int = 0
    probes: list[str] = []  # nodes that seem connected, and must show it before a rollout judges them
