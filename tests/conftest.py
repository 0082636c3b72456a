"""Fixtures for real servers, and the rules of the suite: its order, skips in CI, and logs in failure reports."""

import asyncio
import os
import secrets
import shutil
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from cloudcore.install.address_readers import ADDRESS_MAP
from cloudcore.kube.api import connect
from kubetether.handlers import FAILURE_PREFIX
from lab import manifests, process
from lab.clocks import find_faketime
from lab.servers.broker import Broker
from lab.servers.cluster import Cluster
from lab.servers.containerd import Containerd, why_unavailable
from lab.site import CLOUDCORE, EDGECORE, Installation, Site
from lab.world.world import World
from support import grouping
from support.edge_nodes import delete_bound_pods

LOG_LINES_SHOWN = 60
SERVER_LOG_LINES_SHOWN = 8
SWEPT_KINDS = (
    "EdgeApp",
    "EdgeMachine",
    "EdgeRollout",
    "ImagePrePullJob",
    "Pipeline",
    "Task",
    "SyncPolicy",
    "ClusterSyncPolicy",
    "ObjectSync",
    "ClusterObjectSync",
    "Node",
    "Event",
)
# Longest first.
LONG_FILES = (
    "e2e/test_helm_install.py",
    "e2e/test_rollouts.py",
    "e2e/test_compose.py",
    "e2e/test_image_mirror.py",
    "e2e/test_workloads.py",
    "e2e/compat/test_upgrade.py",
    "e2e/compat/test_served.py",
    "integration/trust/test_lifecycle.py",
    "integration/faults/test_nodes.py",
)
KUBEEDGE_CRDS = Path(__file__).parents[2] / "shared" / "kubeedge-crds"
NO_KUBEEDGE_CRDS = "KubeEdge's published CRDs are not in ../shared/kubeedge-crds, beside the repository"
SYSTEM_CA_FILE = os.environ.get("SSL_CERT_FILE")
# Every core is busy during the suite, so etcd's second thread only spins in search of work.
ETCD_SETTINGS = {"GOMAXPROCS": "1", "GOGC": "400"}


def without_public_cas(command):
    """Importing aiohttp parses every public CA twice, and no test needs one. A test's own setting is kept."""
    ours = any(pair in (CLOUDCORE[-2:], EDGECORE[-2:]) for pair in pairwise(command))
    return {"SSL_CERT_FILE": os.devnull} if ours and os.environ.get("SSL_CERT_FILE") == SYSTEM_CA_FILE else {}


def settings_for(command):
    return ETCD_SETTINGS if Path(command[0]).name == "etcd" else without_public_cas(command)


process.settings_for = settings_for


@contextmanager
def running_cluster(folder, **options):
    try:
        with Cluster(folder, **options) as cluster:
            yield cluster
    finally:
        # pytest keeps its folders for a few runs, and etcd's holds over 100 MB.
        shutil.rmtree(folder / "etcd", ignore_errors=True)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Shared by the tests of one worker: leave it running, and remove cluster-wide objects that you add."""
    with running_cluster(tmp_path_factory.mktemp("cluster"), durable=False) as cluster:
        yield cluster


@pytest.fixture
def private_cluster(tmp_path):
    """An empty cluster that the test may break. It costs several seconds."""
    with running_cluster(tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def make_cluster(tmp_path_factory):
    """`with make_cluster() as cluster`, for a fixture that needs an empty cluster and outlives one test."""
    return lambda: running_cluster(tmp_path_factory.mktemp("cluster"), durable=False)


@contextmanager
def fresh_namespace(api):
    name = f"test-{secrets.token_hex(4)}"
    api.create(manifests.namespace(name))
    yield name
    # No controller empties a deleted namespace, and a later cloudcore would load what is left.
    for kind in ("ConfigMap", "Secret", "Pod"):
        api.delete_all(kind, name)


@pytest.fixture
def namespace(cluster):
    """The name of a fresh namespace."""
    with fresh_namespace(cluster.api) as name:
        yield name


@pytest.fixture(autouse=True)
def no_internal_errors(caplog):
    """A handler's exception is only logged. A test that causes one on purpose ends with `caplog.clear()`."""
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [message for message in messages if message.startswith(FAILURE_PREFIX)]


@pytest.fixture
async def api(cluster):
    async with connect(cluster.kubeconfig) as api:
        yield api


@pytest.fixture
async def start(request):
    """Runs a coroutine until the test ends. Ask for it after `api`, so that it stops first."""
    tasks = []
    yield lambda coroutine: tasks.append(asyncio.create_task(coroutine, name=request.node.name))
    for task in tasks:
        task.cancel()
    for task in tasks:
        with suppress(asyncio.CancelledError):
            await task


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


@pytest.fixture
def faketime():
    """The path of libfaketime."""
    if (library := find_faketime()) is None:
        pytest.skip("faketime is not installed")
    return library


@pytest.fixture(scope="session")
def kubeedge_crds():
    """The folder of KubeEdge's published CRDs. They are not ours to ship, so this skip is allowed even in CI."""
    if not KUBEEDGE_CRDS.is_dir():
        pytest.skip(NO_KUBEEDGE_CRDS)
    return KUBEEDGE_CRDS


@pytest.fixture(scope="session")
def installation(cluster):
    """`cloudcore install` has run on the shared cluster."""
    return Installation(cluster)


def sweep(api):
    # No cloudcore runs now, so nothing else would remove the finalizers.
    for name in api.names("EdgeMachine"):
        api.patch("EdgeMachine", name, {"metadata": {"finalizers": None}})
    for kind in SWEPT_KINDS:
        api.delete_all(kind)
    # No garbage collector runs, so a later node of the same name would seem to have these vitals.
    api.delete_all("Lease", "kube-node-lease")
    for name in api.names("Secret", "kubetether", labels="kubetether.io/edgerollout"):
        api.delete("Secret", name, "kubetether")
    # A cloudcore that may not write it would keep the watched namespaces of an earlier one.
    if ADDRESS_MAP in api.names("ConfigMap", "kubetether"):
        api.delete("ConfigMap", ADDRESS_MAP, "kubetether")
    delete_bound_pods(api)


@pytest.fixture
def swept_api(installation):
    """A client of the shared cluster, which is swept before and after the test. Ask for it before `start`."""
    api = installation.cluster.api
    sweep(api)
    yield api
    sweep(api)


@pytest.fixture
def make_site(installation, namespace, swept_api, tmp_path):
    """`with make_site(kubeconfig=..., cloudcore_flags=...) as site`, where a test must prepare first."""
    return lambda **options: Site(installation, tmp_path / "site", namespace=namespace, **options)


@pytest.fixture(scope="module")
def module_site(installation, tmp_path_factory):
    """One site for all the tests of a file, which may run in any order, and cannot use `site` too."""
    api = installation.cluster.api
    sweep(api)
    with (
        fresh_namespace(api) as name,
        Site(installation, tmp_path_factory.mktemp("site"), namespace=name) as site,
    ):
        yield site
    sweep(api)


@pytest.fixture
def site(make_site):
    """A broker and cloudcore on the shared cluster, with no nodes, policies or ObjectSyncs yet."""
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


@pytest.fixture
def world(tmp_path):
    """A whole control plane, to which machines are added. A test that uses it is `isolated`."""
    with World(tmp_path / "world") as world:
        yield world


def pytest_configure(config):
    grouping.register(config)


def long_files_first(items, workers):
    """`--dist=worksteal` gives each worker one slice of the list, and steals from the ends of the slices."""
    rest = [item for item in items if not any(map(item.path.match, LONG_FILES))]
    ordered = []
    for worker in range(workers):
        head = [item for name in LONG_FILES[worker::workers] for item in items if item.path.match(name)]
        room = max((len(items) - len(ordered)) // (workers - worker) - len(head), 0)
        ordered += head + rest[:room]
        del rest[:room]
    return ordered + rest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items[:] = long_files_first(items, config.workerinput["workercount"])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A failure shows the logs of what its test started, and of the shared servers that were running."""
    running = [started for started in process.recently_started if started.running]
    process.recently_started.clear()
    process.recently_started.extend(dict.fromkeys(running))


def fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        if reason == f"Skipped: {NO_KUBEEDGE_CRDS}":
            return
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
        for path in dict.fromkeys(started.log_path for started in process.recently_started):
            if path.exists():
                lines = SERVER_LOG_LINES_SHOWN if path.stem in ("etcd", "apiserver") else LOG_LINES_SHOWN
                report.sections.append((f"end of {path}", process.tail(path, lines)))
    return report
