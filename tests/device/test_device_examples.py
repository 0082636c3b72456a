"""Every manifest in examples/ is applied, with the changes that its comment asks for, and takes effect."""

import yaml

from lab.bundle import ROOT
from lab.manifests import ended_status
from lab.registry import Registry
from lab.waiting import until, until_equal

EXAMPLES = {path: list(yaml.safe_load_all(path.read_text())) for path in sorted(ROOT.glob("examples/*.yaml"))}
NO_UID = "00000000-0000-0000-0000-000000000000"


def test_each_of_our_kinds_has_an_example():
    crds = [yaml.safe_load(path.read_text()) for path in ROOT.glob("cloudcore/crds/*.yaml")]
    shown = {body["kind"] for bodies in EXAMPLES.values() for body in bodies}
    assert crds and {crd["spec"]["names"]["kind"] for crd in crds} <= shown


def test_the_examples_take_effect(site, tmp_path):
    # The job's disk check should not depend on how full this machine's is.
    edge = site.add_edge("till-1", labels={"region": "north"}, flags=["--max-used-percent=100"])
    with Registry(tmp_path / "registry") as registry:
        image = registry.push("kiosk:2")
        try:
            for path in sorted(EXAMPLES, key=lambda path: NO_UID in path.read_text()):
                text = path.read_text().replace("registry.example.com", registry.address)
                if NO_UID in text:
                    spec = EXAMPLES[path][0]["spec"]
                    target = site.api.get(spec["objectKind"], spec["objectName"])
                    text = text.replace(NO_UID, target["metadata"]["uid"])
                site.cluster.kubectl("apply", "--validate=strict", "-n", site.namespace, "-f-", stdin=text)

            # Of each pair, a policy sends one and a pin the other.
            until_equal(lambda: edge.api.names("ConfigMap"), {"prices", "menu"}, "the ConfigMaps")
            until_equal(lambda: edge.api.names("PriorityClass"), {"checkout", "signage"}, "the classes")
            status = until(lambda: ended_status(site.api.get("ImagePrePullJob", "kiosk-2")), "the job to end")
            assert status["phase"] == "Completed" and image in edge.images()
            pod = until(lambda: site.api.get("Deployment", "kiosk"), "the app")["spec"]["template"]["spec"]
            assert pod["containers"][0]["image"] == image
            assert site.api.get("Service", "kiosk")["spec"]["ports"][0]["nodePort"] == 30080
        finally:
            site.cluster.kubectl("delete", "-n", site.namespace, "edgeapps,deployments,services", "--all")
            site.cluster.kubectl("delete", "priorityclass", "checkout", "signage", "--ignore-not-found")
