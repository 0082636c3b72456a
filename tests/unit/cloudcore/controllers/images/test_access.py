"""Which images a node may fetch, and with which logins."""

import base64
import json
from types import SimpleNamespace

import pytest

from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.controllers.annotations import NO_PULL_SECRETS_ANNOTATION
from cloudcore.controllers.images.access import ImageAccess, ImageDenied
from cloudcore.controllers.pods.ownership import Ownership
from cloudcore.controllers.pods.references import SECRET, only_for_pulls, references
from cloudcore.desired.state import Assignment, DesiredState
from lab.images import build_image
from proto.items import Key, make_item
from proto.sync.status_overlay import POD
from proto.work.image_names import parse_reference
from proto.work.items import make_work
from proto.work.prepull import PULL_KIND, PullWork, RegistryLogin

TILL = "ghcr.io/shop/till:1"
IMAGE = build_image(platforms=["linux/amd64", "linux/arm64"])
OTHER_DIGEST = "sha256:" + "0" * 64


class Fleet:
    def __init__(self, *sandbox_images):
        self.desired = DesiredState()
        self.desired.is_sent_no_logins = lambda _: True
        self.sent_pods, self.resolved, self.registry_error = {}, [], None
        edges = {
            name: SimpleNamespace(has_kubelet=name != "sensor", no_kubelet=name == "sensor")
            for name in ("n", "other", "sensor")
        }
        nodes, pods = SimpleNamespace(edges=edges), SimpleNamespace(is_assigned=self.sent_pods.__contains__)
        ownership, sandbox = Ownership(nodes, self.desired, pods), [*map(parse_reference, sandbox_images)]
        self._access = ImageAccess(self.desired, nodes, ownership, sandbox, self._documents_of)

    async def _documents_of(self, reference, platforms, logins):
        self.resolved.append(str(reference))
        if self.registry_error:
            raise self.registry_error
        return [
            blob.content for blob in (IMAGE.top, IMAGE.manifests[platforms[0]], IMAGE.configs[platforms[0]])
        ]

    def add_pod(
        self, image=TILL, *, name="till", node="n", secrets=(), annotations=None, status=None, **spec
    ):
        metadata = {"namespace": "shop", "name": name, "uid": name, "annotations": annotations}
        spec |= {"nodeName": node, "containers": [{"image": image}]}
        pod = {"metadata": metadata, "spec": spec | {"imagePullSecrets": [{"name": one} for one in secrets]}}
        self.desired.put(item := make_item(POD, pod | {"status": status or {}}))
        assignment = self.sent_pods[item.key] = Assignment(name)
        assignment.pull_secrets = only_for_pulls(pod, {}.get)
        self.desired.assign(assignment, {node}, {item.key, *references(pod, {}.get).needed})
        return item

    def add_secret(self, name, passwords):
        auths = {server: {"username": "u", "password": password} for server, password in passwords.items()}
        data = {".dockerconfigjson": base64.b64encode(json.dumps({"auths": auths}).encode()).decode()}
        item = make_item(SECRET, {"metadata": {"namespace": "shop", "name": name, "uid": name}, "data": data})
        self.desired.put(item)
        return item

    def add_job(self, *images, password=""):
        logins = {"ghcr.io": (RegistryLogin("u", password),)} if password else {}
        self.desired.put(item := make_work(PULL_KIND, "job.1", PullWork("job", images, logins=logins)))
        self.desired.assign(assignment := Assignment("a job"), {"n"}, {item.key})
        return assignment

    async def passwords(self, image=TILL, node="n"):
        logins = await self._access.logins_for(node, parse_reference(image), ["linux/amd64"])
        return [login and login.password for login in logins]

    async def denial(self, image=TILL, node="n"):
        with pytest.raises(ImageDenied) as denied:
            await self.passwords(image, node)
        return str(denied.value)


@pytest.fixture
def fleet():
    return Fleet()


async def test_a_job_grants_its_images_to_its_nodes_while_it_runs(fleet):
    job = fleet.add_job("Not A Name", TILL, "nginx", password="sesame")
    assert await fleet.passwords() == ["sesame"]
    assert await fleet.passwords("docker.io/library/nginx:latest") == [None]
    assert "no job or pod of n names ghcr.io/shop/till:2: name it in" in await fleet.denial(f"{TILL[:-1]}2")
    await fleet.denial("quay.io/shop/till:1")
    await fleet.denial(node="other")
    fleet.desired.release(job)
    await fleet.denial()


@pytest.mark.parametrize(
    "spec",
    [
        {"initContainers": [{"image": TILL}]},
        {"ephemeralContainers": [{"image": TILL}]},
        {"volumes": [{"name": "model", "image": {"reference": TILL}}]},
    ],
)
async def test_a_pod_grants_each_of_its_images(fleet, spec):
    fleet.add_pod("main:1", **spec)
    assert await fleet.passwords() == await fleet.passwords("main:1") == [None]
    await fleet.denial(node="other")


async def test_a_pod_grants_the_image_of_the_revision_that_the_node_is_sent(fleet):
    live = fleet.add_pod(f"{TILL[:-1]}2")
    revised = make_item(POD, json.loads(live.body.replace(b"till:2", b"till:1")))
    fleet.desired.set_variant(fleet.sent_pods[live.key], live.key, revised)
    assert await fleet.passwords() == [None]
    await fleet.denial(f"{TILL[:-1]}2")


async def test_a_policys_copy_of_a_pod_grants_nothing(fleet):
    elsewhere, withheld = fleet.add_pod(node="other"), fleet.add_pod(name="withheld")
    fleet.desired.release(fleet.sent_pods.pop(withheld.key))
    fleet.desired.assign(Assignment("a policy"), {"n"}, {elsewhere.key, withheld.key})
    await fleet.denial()


async def test_what_a_kubelet_writes_grants_nothing(fleet):
    fleet.add_pod("main:1", status={"containerStatuses": [{"image": TILL, "imageID": TILL}]})
    fleet.add_pod(name="mirror", annotations={"kubernetes.io/config.mirror": "hash"})
    await fleet.denial()


async def test_pull_secrets_are_tried_in_the_kubelets_order(fleet):
    fleet.add_secret("wide", {"ghcr.io": "wide", "quay.io": "other registry"})
    fleet.add_secret("also-wide", {"https://ghcr.io/v1/": "also wide"})
    fleet.add_secret("narrow", {"ghcr.io/shop": "narrow"})
    fleet.desired.put(make_item(SECRET, {"metadata": {"namespace": "shop", "name": "opaque", "uid": "1"}}))
    fleet.add_pod(secrets=["missing", "opaque", "wide", "also-wide", "narrow"])
    assert await fleet.passwords() == ["narrow", "wide", "also wide"]


async def test_a_login_serves_only_the_images_of_the_pod_that_may_use_it(fleet):
    fleet.add_secret("login", {"ghcr.io": "sesame"})
    fleet.add_pod("ghcr.io/shop/till:2", name="with", secrets=["login"])
    fleet.add_pod(name="of-an-app", secrets=["login"], annotations={NO_PULL_SECRETS_ANNOTATION: "true"})
    assert await fleet.passwords() == [None]


@pytest.mark.parametrize("doubt", ["unconfirmed", "frozen", "without body"])
async def test_a_pull_secret_that_is_not_read_yet_is_not_taken_for_missing(fleet, doubt):
    fleet.add_pod(secrets=["login"])
    if doubt == "unconfirmed":
        fleet.desired.unconfirmed.add(Key(SECRET, "shop", "login"))
    elif doubt == "frozen":
        fleet.desired.freeze({SECRET})
    else:
        fleet.desired.unload(fleet.add_secret("login", {})._replace(body=b""))
    assert "has not read the pull Secret shop/login yet" in await fleet.denial()


async def test_a_job_need_not_wait_for_a_pods_pull_secret(fleet):
    fleet.add_job(TILL, password="sesame")
    fleet.add_pod(f"{TILL[:-1]}2", secrets=["login"])
    fleet.desired.unconfirmed.add(Key(SECRET, "shop", "login"))
    assert await fleet.passwords() == ["sesame"]


async def test_a_denial_says_so_while_the_jobs_are_not_loaded(fleet):
    fleet.desired.freeze({PULL_KIND})
    assert "has not loaded the jobs and pods of n yet" in await fleet.denial()


async def test_a_name_with_a_tag_and_a_digest_grants_the_digest(fleet):
    fleet.add_pod(f"{TILL}@{OTHER_DIGEST}")
    assert await fleet.passwords(f"ghcr.io/shop/till@{OTHER_DIGEST}") == [None]
    await fleet.denial()
    await fleet.denial(f"{TILL}@{IMAGE.top.digest}")
    assert fleet.resolved == []


async def test_a_tag_grants_the_digests_that_it_has_now(fleet):
    fleet.add_job(TILL, password="sesame")
    for blob in (IMAGE.top, *IMAGE.manifests.values()):
        assert await fleet.passwords(f"ghcr.io/shop/till@{blob.digest}") == ["sesame"]
    await fleet.denial(f"ghcr.io/shop/till@{OTHER_DIGEST}")
    await fleet.denial(f"ghcr.io/shop/other@{IMAGE.top.digest}")
    assert set(fleet.resolved) == {TILL}


async def test_a_registry_that_is_down_is_no_denial_and_a_missing_tag_is(fleet):
    fleet.add_job(TILL)
    fleet.registry_error = TransientImageError("HTTP 502")
    with pytest.raises(TransientImageError):
        await fleet.passwords(f"{TILL}@{IMAGE.top.digest}")
    fleet.registry_error = ImageError("HTTP 404")
    await fleet.denial(f"{TILL}@{IMAGE.top.digest}")


async def test_a_node_that_may_take_pods_may_fetch_a_pause_image(fleet):
    for image in ("registry.k8s.io/pause:3.10", f"rancher/mirrored-pause@{OTHER_DIGEST}"):
        assert await fleet.passwords(image) == [None]
        assert "--sandbox-image" not in await fleet.denial(image, "sensor")
    for image in ("ghcr.io/pause/till:1", "ghcr.io/menopause:1"):
        assert "--sandbox-image" in await fleet.denial(image)


async def test_named_sandbox_images_replace_the_default():
    fleet = Fleet("ghcr.io/shop/sandbox:1")
    assert await fleet.passwords("ghcr.io/shop/sandbox:1") == [None]
    assert await fleet.passwords(f"ghcr.io/shop/sandbox@{IMAGE.top.digest}") == [None]
    await fleet.denial("ghcr.io/shop/sandbox:2")
    await fleet.denial("registry.k8s.io/pause:3.10")


def test_a_pull_secret_that_the_pod_also_reads_is_not_only_for_pulls():
    spec = {
        "imagePullSecrets": [{"name": name} for name in ("pulled", "mounted", "read")],
        "volumes": [{"name": "login", "secret": {"secretName": "mounted"}}],
        "ephemeralContainers": [{"envFrom": [{"secretRef": {"name": "read"}}]}],
    }
    pod = {"metadata": {"namespace": "shop", "name": "till"}, "spec": spec}
    assert only_for_pulls(pod, {}.get) == {Key(SECRET, "shop", "pulled")}
