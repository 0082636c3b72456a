"""A scenario's part of a site: a namespace, the edges that hold its objects, and the objects' content."""

import base64
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from lab import manifests
from lab.bench.meters import open_store
from lab.client import Json
from lab.process import Process
from lab.servers.relay import RateLimitedRelay
from lab.site import Edge, Site
from lab.waiting import until, until_equal

SET_LABEL = "set"
# Objects of any other set are written for a baseline, and go to no node.
SYNCED = "synced"

_SETTLE_SECONDS = 300


def random_text(length: int) -> str:
    """Six random bits a character, so no compression can save more than a quarter."""
    return base64.b64encode(secrets.token_bytes(length)).decode()[:length]


class Fixture:
    def __init__(self, site: Site, namespace: str) -> None:
        self.site = site
        self.namespace = namespace
        self.api = site.api.within(namespace)
        self.node_labels = {"scenario": namespace}

    @property
    def servers(self) -> dict[str, Process]:
        cluster = self.site.cluster
        return {
            "etcd": cluster.etcd,
            "kube-apiserver": cluster.apiserver,
            "cloudcore": self.site.cloud,
            "Mosquitto": self.site.broker,
        }

    def add_edges(self, count: int = 1, *, relay: bool = True) -> list[Edge]:
        names = (f"{self.namespace}-{number}" for number in range(count))
        return self.site.add_edges(*names, labels=self.node_labels, relay=relay)

    def add_limited_edge(self, suffix: str = "0", *, start: bool = True) -> tuple[Edge, RateLimitedRelay]:
        """An edge and its link, which has no limit yet."""
        link, name = self.site.add_rate_limited_relay(), f"{self.namespace}-{suffix}"
        return self.site.add_edge(name, labels=self.node_labels, relay=link, start=start), link

    def add_policy(self, *, receipts: bool = True) -> None:
        """Sends this scenario's SYNCED ConfigMaps to its nodes."""
        rule = {"apiVersion": "v1", "kind": "ConfigMap", "selector": {"matchLabels": {SET_LABEL: SYNCED}}}
        policy = manifests.sync_policy("bench", rule, node_labels=self.node_labels)
        if not receipts:
            policy["spec"]["receipts"] = False
        self.api.create(policy)

    def create(self, numbers: range, size_bytes: int, set_name: str = SYNCED) -> list[str]:
        """Makes ConfigMaps of random text, and returns their names."""

        def create_one(number: int) -> str:
            name, data = f"{set_name}-{number}", {"text": random_text(size_bytes)}
            self.api.create(manifests.config_map(name, data, {SET_LABEL: set_name}))
            return name

        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(create_one, numbers))

    def create_incompressible(self, name: str, size_bytes: int) -> Json:
        """Makes a ConfigMap of random bytes, which takes at least that many on a link."""
        noise = {"binaryData": {"noise": base64.b64encode(secrets.token_bytes(size_bytes)).decode()}}
        return self.api.create(manifests.config_map(name, {}, {SET_LABEL: SYNCED}) | noise)

    def write(self, name: str, data: Mapping[str, str]) -> Json:
        return self.api.patch("ConfigMap", name, {"data": dict(data)})

    def wait_stored(self, edge: Edge, count: int) -> None:
        with open_store(edge) as store:
            until_equal(store.count, count, f"the ConfigMaps on {edge.name}", _SETTLE_SECONDS)

    def wait_for_receipts(self) -> None:
        """Keeps the receipts of one measurement from slowing the next."""
        until(
            lambda: self.site.cloud.metric("kubetether_receipt_backlog") == 0,
            "cloudcore to write its receipts",
            _SETTLE_SECONDS,
        )
