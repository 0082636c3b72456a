"""A private registry and devices with --images-over-link: logins stay in the cloud, and costs are known before."""

import base64
import json
import random
from contextlib import contextmanager

import pytest

from bus.tls import client_context
from cloudcore.controllers.images.estimates import JOB_IP_BYTES
from cloudcore.desired.logins import EMPTY_SECRET_VERSION
from cloudcore.kube.node_budget import BUDGET_ANNOTATION
from cloudcore.kube.resources import PRE_PULL_JOBS, SECRETS
from cloudcore.trust.https_client import call_cloud
from edgecore.identity.files import load_identity
from lab import manifests
from lab.bench.estimates import Estimates
from lab.process import run
from lab.servers.registry import Registry
from lab.site import CLOUDCORE
from lab.waiting import until, until_equal
from proto.images import exchange
from proto.messages import Close, CloseReason, KubeletHealth
from proto.names import SHARDS, shard_of
from proto.sync.packing import unpack
from proto.work.prepull import PULL_KIND
from support.commands import why
from support.edge_nodes import bound_pod, grant_in, wait_allowed
from support.ha_checks import FAR, NEAR, wait_sessions
from support.job_checks import KIND, run_job, start_job, wait_no_work
from support.kubelet_checks import announce_kubelet
from support.secret_search import PASSWORD, files_with_the_secret
from support.untrusted_device import connected

OVER_LINK = "--images-over-link"
CONTENT = random.Random(1).randbytes(1_000_000)
CLIENT = next(name for number in range(99) if shard_of(name := f"client-{number}") >= SHARDS // 2)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry"), ("fleet", PASSWORD)) as registry:
        yield registry


@pytest.fixture(scope="module")
def site(module_site, registry):
    """FAR has its images over the link, and the second replica serves it. NEAR pulls directly."""
    site = module_site
    assert site.cloud.stop() == 0
    for cloud in (site.cloud, site.add_replica(start=False)):
        cache = cloud.log_path.parent / "cache"
        cloud.command += [f"--image-registry=http://{registry.address}", f"--cache-dir={cache}"]
        cloud.start()
    site.add_edge(FAR, flags=["--max-used-percent=100", OVER_LINK], labels={"images": "link"})
    site.add_edge(NEAR, flags=["--max-used-percent=0.001"], labels={"images": "direct"})
    site.add_edge(CLIENT, start=False)
    wait_sessions([site.cloud, *site.replicas], [1, 1])
    config = json.dumps({"auths": {registry.address: {"username": "fleet", "password": PASSWORD}}})
    config = " " * (-config.index(PASSWORD) % 3) + config  # so that a search finds the password in base64
    secret = manifests.secret("login", {".dockerconfigjson": config})
    site.api.create(secret | {"type": "kubernetes.io/dockerconfigjson"})
    return site


@pytest.fixture(scope="module")
def login(site):
    return f"{site.namespace}/login"


@contextmanager
def pod(site, name, node, image="none", **spec):
    manifest = bound_pod(name, node, imagePullSecrets=[{"name": "login"}], **spec)
    manifest["spec"]["containers"][0]["image"] = image
    site.api.create(manifest)
    try:
        yield
    finally:
        site.api.delete("Pod", name)


def has_login(edge):
    return PASSWORD.encode() in base64.b64decode(edge.api.get("Secret", "login")["data"][".dockerconfigjson"])


@contextmanager
def near_over_link(site, *flags):
    """Turns the flag on for the block."""
    edge = site.edges[NEAR]
    for command in ([*edge.command, OVER_LINK, *flags], list(edge.command)):
        assert edge.stop() == 0
        edge.command = command
        edge.start()
        wait_sessions([site.cloud], [1])
        if OVER_LINK in command:
            yield


def cost(site, image, *flags, kubeconfig=None):
    kubeconfig = kubeconfig or site.cluster.kubeconfig
    command = [*CLOUDCORE, "image", "cost", image, *flags, f"--server={site.cloud.url}"]
    return run([*command, f"--kubeconfig={kubeconfig}"], check=False)


def costs(site, image, login, *flags):
    """The exit code, and each node's entry."""
    result = cost(site, image, f"--secret={login}", "-o", "json", *flags)
    assert result.stdout, result.stderr
    return result.returncode, {node["name"]: node for node in json.loads(result.stdout)["nodes"]}


def test_a_node_reads_only_its_own_images_and_no_session_carries_a_login(site, registry, login):
    """The device has its own client, which decrypts all that it is sent. Its replica stops, and starts again."""
    of_job, of_pod, of_another = (registry.push(f"private:{tag}") for tag in ("job", "pod", "another"))
    _, replica = clouds = [site.cloud, *site.replicas]

    def sessions():
        return sum(cloud.metric("kubetether_sessions") for cloud in clouds)

    def check_a_first_sync():
        wanted = {PULL_KIND, SECRETS.item_kind, "v1/Pod"}
        with connected(site, CLIENT, kubelet=KubeletHealth.ALIVE) as device:
            puts = device.puts_until(lambda puts: wanted <= {put.kind for put in puts})
            stored, bodies = {}, b""
            for put in puts:
                stored[put.kind, put.name] = unpack(put, stored.get((put.kind, put.name))).body
                bodies += stored[put.kind, put.name]
            assert of_job.encode() in bodies
            assert PASSWORD.encode() not in bodies and base64.b64encode(PASSWORD.encode()) not in bodies
            for image in (of_job, of_pod, f"{of_pod}@{registry.images[of_pod].top.digest}"):
                documents = device.describe(image).documents
                assert documents[0] == registry.images[image.partition("@")[0]].top.content
            for image in (of_another, f"{of_pod}@{registry.images[of_another].top.digest}"):
                assert device.describe(image).reason == exchange.RefusalReason.DENIED
            device.session.send_close(Close(CloseReason.STOPPING, "done"))
            device.until(lambda: sessions() == 2, "the session to end")

    start_job(site, "unanswered", [of_job], CLIENT, imageSecrets=login, annotations={"continuous": "true"})
    with pod(site, "own", CLIENT, of_pod), pod(site, "anothers", FAR, of_another):
        check_a_first_sync()
        assert clouds.pop().stop() == 0
        check_a_first_sync()
        replica.start()
        clouds.append(replica)
        wait_sessions(clouds, [1, 1])
        check_a_first_sync()
    site.api.delete(KIND, "unanswered")


async def test_a_device_loses_its_logins_with_the_flag_and_gets_them_back_without(api, site):
    edge = announce_kubelet(site, site.edges[NEAR])

    def receipt_versions():
        receipts = (one for one in site.api.list("ObjectSync") if one["metadata"]["name"].startswith(NEAR))
        return [
            one["status"]["objectResourceVersion"] for one in receipts if one["spec"]["objectName"] == "login"
        ]

    with pod(site, "till", NEAR):
        until(lambda: has_login(edge), "the login")
        assert files_with_the_secret(edge.data_dir)
        with near_over_link(site):
            until_equal(lambda: files_with_the_secret(edge.data_dir), set(), "the files with the login")
            assert not has_login(edge)
            until_equal(receipt_versions, [EMPTY_SECRET_VERSION], "the receipt")
            assert (await why(api, site, "login", SECRETS, NEAR)).current
            status = ["status", "-l", "images=direct", "-o", "json"]
            until(
                lambda: json.loads(site.cloudcore(*status).stdout)["nodes"][0]["state"] == "in-step", "sync"
            )
        until(lambda: has_login(edge), "the login again")


def test_a_pull_secret_arrives_whole_while_a_pod_reads_it_or_a_policy_selects_it(site):
    edge = announce_kubelet(site, site.edges[FAR])
    with pod(site, "pulls", FAR):
        until_equal(lambda: has_login(edge), False, "the empty Secret")
        with pod(site, "mounts", FAR, volumes=[{"name": "login", "secret": {"secretName": "login"}}]):
            until(lambda: edge.api.get("Pod", "mounts"), "the pod")
            assert has_login(edge)
        until_equal(lambda: has_login(edge), False, "the empty Secret again")

        site.api.create(
            manifests.sync_policy("logins", {"apiVersion": "v1", "kind": "Secret", "names": ["login"]})
        )
        until(lambda: has_login(edge), "the policy's Secret")
        nothing = [{"apiVersion": "v1", "kind": "Secret", "names": ["none"]}]
        site.api.patch("SyncPolicy", "logins", {"spec": {"resources": nothing}})
        until_equal(lambda: has_login(edge), False, "the empty Secret again")

        debugger = {"name": "debug", "image": "none", "envFrom": [{"secretRef": {"name": "login"}}]}
        path = f"{site.api.path('Pod', 'pulls')}/ephemeralcontainers"
        site.api.request(
            "PATCH", path, {"spec": {"ephemeralContainers": [debugger]}}, "application/merge-patch+json"
        )
        until(lambda: has_login(edge), "the Secret that the debugger reads")
    until_equal(lambda: files_with_the_secret(edge.data_dir), set(), "the files with the login")


def test_the_cost_is_within_a_tenth_of_what_a_job_then_sends(site, registry, login):
    """A first image, and a version that takes about 10 KB."""
    edge, meter = site.edges[FAR], Estimates(site)
    changed = CONTENT[:500_000] + random.Random(2).randbytes(4096) + CONTENT[504_096:]
    first, second = registry.push("till:1", [{"app": CONTENT}]), registry.push("till:2", [{"app": changed}])

    def sent_bytes():
        counts = meter.of(FAR, site.replicas[0])
        return counts["images"] + counts["work"]

    def estimate_of(image):
        before = sent_bytes()
        code, nodes = costs(site, image, login, "-l", "images=link")
        assert (code, list(nodes), nodes[FAR]["fitsDisk"], nodes[FAR]["fitsBudget"]) == (0, [FAR], True, True)
        assert sent_bytes() - before < 3000  # only the inventory has crossed the link
        return nodes[FAR]

    for name, image, most_bytes in (("first", first, 1_100_000), ("second", second, 12_000)):
        estimate, before = estimate_of(image), sent_bytes()
        assert estimate["bytes"] < most_bytes and estimate["directBytes"] > len(CONTENT)
        assert run_job(site, name, [image], FAR, imageSecrets=login)["phase"] == "Completed"
        wait_no_work(edge)
        assert estimate["bytes"] == pytest.approx(sent_bytes() - before, rel=0.1)
    assert estimate_of(second)["bytes"] == JOB_IP_BYTES
    assert files_with_the_secret(edge.data_dir) == set()


def test_two_replicas_download_a_layer_and_make_its_recipe_once(site, registry, login):
    content, clouds = random.Random(4).randbytes(600_000), [site.cloud, *site.replicas]
    images = [registry.push(f"fleet:{tag}", [{"app": content, "tag": tag.encode()}]) for tag in "12"]

    def work():
        downloads = sum(cloud.metric("kubetether_image_downloads_total") for cloud in clouds)
        return downloads, sum(
            cloud.metric("kubetether_image_recipes_total", result="made") for cloud in clouds
        )

    with near_over_link(site, "--max-used-percent=100"):
        run_job(site, "fleet-1", images[:1], FAR, NEAR, imageSecrets=login)
        downloads, recipes = work()
        status = run_job(site, "fleet-2", images[1:], FAR, NEAR, imageSecrets=login, concurrency=2)
    assert status["phase"] == "Completed" and status["bytesMoved"] < 10_000
    assert work() == (downloads + 1, recipes + 1)
    unlike = registry.push("fleet:unlike", [{"other": random.Random(5).randbytes(50_000)}])
    assert "goes whole: it has too little" in costs(site, unlike, login, "-l", "images=link")[1][FAR]["cause"]
    assert site.replicas[0].metric("kubetether_image_downloads_total") == 0


async def test_only_a_replica_may_ask_the_leader_for_images(site):
    credentials = load_identity(site.edges[FAR].data_dir).credentials
    for tls in (client_context(credentials.bundle), client_context(credentials.bundle, credentials)):
        async with call_cloud([site.cloud.url], "/v1/leader-images", tls, body=b"") as answer:
            assert answer.status == 403


def test_an_offline_node_and_one_that_pulls_directly_have_only_an_upper_bound(site, registry, login):
    image = registry.push("menu:1", [CONTENT[::-1]])
    code, nodes = costs(site, image, login)
    assert code == 4
    assert {name: node["state"] for name, node in nodes.items()} == {
        FAR: "planned",
        NEAR: "direct",
        CLIENT: "offline",
    }
    for node in (nodes[NEAR], nodes[CLIENT]):
        assert (node["bytes"], node["fitsDisk"], node["fitsBudget"]) == (None, None, None)
        assert node["maxBytes"] == pytest.approx(nodes[FAR]["bytes"], rel=0.01)


def test_an_image_that_fits_neither_a_disk_nor_a_budget_is_shown_so(site, registry, login):
    image = registry.push("large:1", [random.Random(3).randbytes(5_000_000)])

    def set_budget(text):
        site.api.patch("Node", FAR, {"metadata": {"annotations": {BUDGET_ANNOTATION: text}}})

    set_budget("4MB/month")
    with near_over_link(site):
        result = cost(site, image, f"--secret={login}", "-l", "images")
    set_budget(None)
    rows = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    assert result.returncode == 3
    assert "yes (needs" in rows[FAR] and "NO (" in rows[FAR] and " left)" in rows[FAR]
    assert "NO (needs" in rows[NEAR] and "yes (no budget)" in rows[NEAR]
    assert "Bases do not count as free disk" in result.stdout

    set_budget("200mb")
    shown = cost(site, image, f"--secret={login}", "-l", "images=link").stdout
    set_budget(None)
    assert "NO (see below)" in shown and "is '200mb', but that names no period" in shown


def test_a_caller_needs_the_right_to_create_jobs_and_to_read_the_secret(site, registry, login):
    image, kubeconfig = registry.push("rights:1"), site.cluster.kubeconfig_for("planner")

    def ask():
        return cost(site, image, f"--secret={login}", "-l", "images=link", kubeconfig=kubeconfig)

    assert "user planner may not create imageprepulljobs" in ask().stderr
    group, plural = PRE_PULL_JOBS.group, PRE_PULL_JOBS.plural
    site.cluster.grant("planner", [{"apiGroups": [group], "resources": [plural], "verbs": ["create"]}])
    wait_allowed(site.cluster, "planner", "create", plural, group=group)
    assert "user planner may not get secrets" in ask().stderr
    rule = {"resources": ["secrets"], "resourceNames": ["login"], "verbs": ["get"]}
    grant_in(site.cluster, site.namespace, "planner", rule)
    assert ask().returncode == 0


@pytest.mark.parametrize(
    ("image", "flags", "cause"),
    [
        ("{registry}/till:1", [], "wants a login"),
        ("localhost:{port}/till:1", [], "--image-registry"),
        ("{registry}/till:1", ["--secret=kubetether/kubetether-ca"], "cloudcore's own namespace"),
        ("{registry}/till:1", ["-l", "images=none"], "no edge node matches"),
    ],
)
def test_a_mistake_is_one_line(site, registry, image, flags, cause):
    result = cost(site, image.format(registry=registry.address, port=registry.port), *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr
