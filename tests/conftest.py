"""Fixtures for real servers.

Tests live in tests/<area>/test_*.py under unique basenames. The folders have no __init__.py: with one,
tests/proto would be imported in place of proto.
"""

import os
import secrets
import shutil
from contextlib import contextmanager

import pytest

from lab import manifests, process
from lab.broker import Broker
from lab.cluster import Cluster
from lab.containerd import Containerd, why_unavailable
from lab.site import Installation, Site

LOG_LINES_SHOWN = 60
SERVER_LOG_LINES_SHOWN = 8
SWEPT_KINDS = (
    "ImagePrePullJob",
    "SyncPolicy",
    "ClusterSyncPolicy",
    "ObjectSync",
    "ClusterObjectSync",
    "Node",
    "Event",
)


@contextmanager
def running_cluster(folder):
    try:
        with Cluster(folder) as cluster:
            yield cluster
    finally:
        # pytest keeps its folders for a few runs, and etcd's holds over 100 MB.
        shutil.rmtree(folder / "etcd", ignore_errors=True)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Shared by the tests of one worker: leave it running, and remove cluster-wide objects that you add."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def private_cluster(tmp_path):
    """An empty cluster that the test may break. It costs several seconds."""
    with running_cluster(tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    """The name of a fresh namespace."""
    name = f"test-{secrets.token_hex(4)}"
    cluster.api.create(manifests.namespace(name))
    yield name
    # No controller empties a deleted namespace, and a later cloudcore would load what is left.
    for kind in ("ConfigMap", "Secret", "Pod"):
        cluster.api.delete_all(kind, name)


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
def containerd(tmp_path):
    """An empty runtime that the test may stop."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with Containerd(tmp_path / "containerd") as containerd:
        yield containerd


@pytest.fixture(scope="session")
def installation(cluster):
    """`cloudcore install` has run on the shared cluster."""
    return Installation(cluster)


@pytest.fixture
def make_site(installation, namespace, tmp_path):
    """`with make_site(kubeconfig=..., cloudcore_flags=...) as site`, where a test must prepare first."""

    def sweep():
        for kind in SWEPT_KINDS:
            installation.cluster.api.delete_all(kind)

    sweep()
    yield lambda **options: Site(installation, tmp_path / "site", namespace=namespace, **options)
    sweep()


@pytest.fixture
def site(make_site):
    """A broker and cloudcore on the shared cluster, with no nodes, policies or records yet."""
    with make_site() as site:
        yield site


@pytest.fixture
def open_site(make_site):
    """A site whose broker lets anyone read and write anything, so that only the session protects."""
    with make_site(open_broker=True) as site:
        yield site


@pytest.fixture
def private_site(private_cluster, tmp_path):
    """A site whose API server and etcd the test may kill."""
    with Site(Installation(private_cluster), tmp_path / "private-site") as site:
        yield site


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    process.recent_logs.clear()


def fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        report.outcome = "failed"
        report.longrepr = f"Under CI=true a skip is a failure. {reason}"
        vars(report).pop("wasxfail", None)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    fail_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    fail_skip_in_ci(report)
    if report.failed:
        for path in dict.fromkeys(process.recent_logs):
            if path.exists():
                lines = SERVER_LOG_LINES_SHOWN if path.stem in ("etcd", "apiserver") else LOG_LINES_SHOWN
                report.sections.append((f"end of {path}", process.tail(path, lines)))
    return report
