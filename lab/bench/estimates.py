"""cloudcore's own estimate of each node's IP bytes, read as Prometheus would read it."""

import secrets
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from lab.site import Cloudcore, Site
from lab.waiting import until

PATH = "/metrics/nodes"


class Estimates:
    def __init__(self, site: Site) -> None:
        self._cloud = site.cloud
        name = f"scraper-{secrets.token_hex(4)}"
        site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
        rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}
        site.cluster.grant(f"system:serviceaccount:{site.namespace}:{name}", [rule])
        self._token = site.cluster.kubectl(
            "create", "token", name, "-n", site.namespace, "--duration=48h"
        ).strip()
        until(self.page, "the scraper's right to take effect")

    def page(self, replica: Cloudcore | None = None) -> str:
        return (replica or self._cloud).get(PATH, self._token)

    def of(self, node: str, replica: Cloudcore | None = None) -> Counter[str]:
        """This month's bytes by cause, or for objects by kind."""
        return Counter(
            {
                sample.labels.get("kind", sample.labels["cause"]): int(sample.value)
                for family in text_string_to_metric_families(self.page(replica))
                for sample in family.samples
                if sample.name == "kubetether_node_ip_bytes_total" and sample.labels["node"] == node
            }
        )
