"""Faults that make things look deleted to cloudcore. The API server may be down too, so each call is retried."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lab.client import Client
from lab.servers.cluster import Cluster
from lab.waiting import until

POLICY = "all"
TYPOS = ({"apiVersion": "v1", "kind": "ConfigMpa"}, {"apiVersion": "core/v1", "kind": "ConfigMap"})

_CRDS = (
    "pipelines.kubetether.io",
    "tasks.kubetether.io",
    "edgemachines.kubetether.io",
    "edgerollouts.kubetether.io",
    "imageprepulljobs.operations.kubeedge.io",
    "objectsyncs.reliablesyncs.kubeedge.io",
    "syncpolicies.kubetether.io",
)
_TIMEOUT_SECONDS = 180


@contextmanager
def mistyped_policy(api: Client, typo: dict[str, str]) -> Iterator[None]:
    def edit(entry: dict[str, str]) -> None:
        change = partial(api.patch, "SyncPolicy", POLICY, {"spec": {"resources": [entry]}})
        until(change, "the policy to be edited", _TIMEOUT_SECONDS)

    edit(typo)
    yield
    edit({"apiVersion": "v1", "kind": "ConfigMap"})


@contextmanager
def transient_404(cluster: Cluster) -> Iterator[None]:
    def set_served(name: str, served: bool) -> bool:
        cluster.set_served(name, served)
        return True

    for name in _CRDS:
        until(partial(set_served, name, False), f"{name} to be turned off", _TIMEOUT_SECONDS)
    yield
    for name in _CRDS:
        until(partial(set_served, name, True), f"{name} to be turned on", _TIMEOUT_SECONDS)
