"""What the checks share: the connection, the command's flags, and the one list of Nodes."""

from collections.abc import AsyncIterator, Set
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network

from cloudcore.checks.nodes import NodeFacts, parse_node
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import NAMESPACES, NODES, PODS
from proto.json_struct import Json

Network = IPv4Network | IPv6Network

KUBE_SYSTEM = "kube-system"


@dataclass
class Survey:
    api: Api
    system_namespace: str
    user: str = ""  # cloudcore's, if it is not to be looked up
    groups: tuple[str, ...] = ()
    watch_namespaces: frozenset[str] = frozenset()
    pod_ranges: tuple[Network, ...] = ()
    _nodes: list[NodeFacts] | None = field(default=None, init=False)

    async def nodes(self) -> list[NodeFacts]:
        if self._nodes is None:
            self._nodes = [parse_node(node) async for node in self.api.list_all(NODES.path())]
        return self._nodes

    async def edges(self) -> list[NodeFacts]:
        return [node for node in await self.nodes() if node.is_edge]

    async def lacks_namespace(self, name: str) -> bool:
        """False if the caller may not look."""
        try:
            return await self.api.find(NAMESPACES.path(name=name)) is None
        except ApiError as error:
            if error.status != 403:
                raise
            return False

    async def pods_on(self, nodes: Set[str], label_selector: str = "") -> AsyncIterator[Json]:
        """From one list, because a field selector can name only one Node."""
        if nodes:
            selectors = {"fieldSelector": "spec.nodeName!=", "labelSelector": label_selector}
            async for pod in self.api.list_all(PODS.path(), **selectors):
                if pod["spec"]["nodeName"] in nodes:
                    yield pod


def full_name(obj: Json) -> str:
    return "{namespace}/{name}".format_map(obj["metadata"])


def command_words(container: Json) -> list[str]:
    """The command and its arguments. A shell's script counts as its words."""
    parts = [*(container.get("command") or ()), *(container.get("args") or ())]
    return [word.strip("'\"") for part in parts for word in part.split()]


def flag_values(words: list[str], flag: str) -> list[str]:
    """Each value of `--flag=VALUE` or `--flag VALUE`."""
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name == flag:
            values.append(value if equals else following)
    return values
