"""The lab's stand-in for a cluster that other teams use."""

import base64
import zlib

from lab import busy_cluster, manifests

KINDS = ("Node", "Pod", "Deployment", "DaemonSet", "Service", "Secret")


def count(api):
    return {kind: len(api.list(kind, labels=busy_cluster.BUSY_LABEL)) for kind in KINDS}


def test_what_it_adds_is_removed_and_nothing_else(cluster, namespace):
    api = cluster.api
    api.within(namespace).create(manifests.secret("ours", {}))

    with busy_cluster.filled(api, workers=2, teams=1, helm_secrets=3):
        (name,) = busy_cluster.add_helm_secrets(api, namespace, 1, 4096)
        release = base64.b64decode(api.get("Secret", name, namespace)["data"]["release"])
        assert len(zlib.compress(release)) >= len(release) == 4096
        assert count(api) == {"Node": 2, "Pod": 2, "Deployment": 1, "DaemonSet": 2, "Service": 1, "Secret": 7}

    assert count(api) == dict.fromkeys(KINDS, 0)
    assert api.names("Secret", namespace) == {"ours"}
