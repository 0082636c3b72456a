"""Every manifest in examples/ is applied, with the changes that its comment asks for, and takes effect.

The EdgeMachine is run with the other tests of its kind.
"""

import os
import shutil
import time

import pytest
import yaml

from lab.bundle import ROOT
from lab.manifests import condition, ended_status, secret
from lab.servers.certificates import LabAuthority
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from support.kubelet_checks import announce_kubelet

EXAMPLES = {path: list(yaml.safe_load_all(path.read_text())) for path in sorted(ROOT.glob("examples/*.yaml"))}
NO_UID = "00000000-0000-0000-0000-000000000000"
RUN_COMMANDS = {"Pipeline", "EdgeMachine"}


def test_the_examples_take_effect(site, tmp_path):
    # The job's disk check should not depend on how full this machine's is.
    edge = site.add_edge("till-1", labels={"region": "north"}, flags=["--max-used-percent=100"])
    announce_kubelet(site, edge)  # the app's image is pulled only where its pods could run
    with Registry(tmp_path / "registry") as registry:
        image = registry.push("kiosk:2")
        try:
            for path in sorted(EXAMPLES, key=lambda path: NO_UID in path.read_text()):
                if any(body["kind"] in RUN_COMMANDS for body in EXAMPLES[path]):
                    continue
                text = path.read_text().replace("registry.example.com", registry.address)
                if NO_UID in text:
                    spec = EXAMPLES[path][0]["spec"]
                    target = site.api.get(spec["objectKind"], spec["objectName"])
                    text = text.replace(NO_UID, target["metadata"]["uid"])
                site.cluster.kubectl("apply", "--validate=strict", "-n", site.namespace, "-f-", stdin=text)

            # Of each pair, a policy sends one and a pin the other.
            until_equal(lambda: edge.api.names("ConfigMap"), {"prices", "menu", "receipt"}, "the ConfigMaps")
            assert edge.api.get("ConfigMap", "receipt")["data"] == {
                "header": "till-1, in the north",
                "footer.tmpl": "Thank you, {{ .Customer }}",
            }
            until_equal(lambda: edge.api.names("PriorityClass"), {"checkout", "signage"}, "the classes")
            status = until(lambda: ended_status(site.api.get("ImagePrePullJob", "kiosk-2")), "the job to end")
            assert status["phase"] == "Completed" and image in edge.images()
            pod = until(lambda: site.api.get("Deployment", "kiosk"), "the app")["spec"]["template"]["spec"]
            assert pod["containers"][0]["image"] == image
            assert site.api.get("Service", "kiosk")["spec"]["ports"][0]["nodePort"] == 30080
            until_equal(
                lambda: condition(site.api.get("EdgeRollout", "tills"), "Ready").get("reason"),
                "Complete",
                "the rollout's first revision",
            )
        finally:
            site.cluster.kubectl("delete", "-n", site.namespace, "edgeapps,deployments,services", "--all")
            site.cluster.kubectl("delete", "priorityclass", "checkout", "signage", "--ignore-not-found")


def run_pipeline(site, example, name, **variables):
    """Gives its last status. `variables` must replace each of the example's that names a path or a service."""
    *others, pipeline = yaml.safe_load_all((ROOT / "examples" / example).read_text())
    assert variables.keys() <= pipeline["spec"]["vars"].keys()
    pipeline["metadata"]["name"] = name
    pipeline["spec"]["vars"] |= variables
    text = yaml.safe_dump_all([*others, pipeline])
    assert not [
        word for word in ("/etc/", "/var/log", "systemctl") if word in text.replace(str(site.folder), "")
    ]
    site.cluster.kubectl("apply", "--validate=strict", "-n", site.namespace, "-f-", stdin=text)
    return until(lambda: ended_status(site.api.get("Pipeline", name)), f"{name} to end")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_the_pipelines_clean_logs_and_roll_a_certificate_out_or_back(site):
    site.add_edge("till-1", labels={"region": "north"}, flags=["--allow-tasks"])
    logs, tls = site.folder / "till's logs", site.folder / "till's tls"

    logs.mkdir()
    for name, days in {"new.log": 1, "old.log": 9, "old.log.1.gz": 30, "old.db": 30}.items():
        (logs / name).touch()
        os.utime(logs / name, (time.time() - days * 86_400,) * 2)
    status = run_pipeline(site, "pipeline-logs.yaml", "logs", dirs=[str(logs / "absent"), str(logs)])
    assert status["phase"] == "Succeed", status
    assert {path.name for path in logs.iterdir()} == {"new.log", "old.db"}

    certificate, key = (pem.decode() for pem in LabAuthority().issue("till"))
    site.api.create(secret("till-tls-2", {"tls.crt": certificate, "tls.key": key}))
    (tls / "till-tls-1").mkdir(parents=True)
    (tls / "till-tls-1/tls.crt").write_text("old\n")
    (tls / "current").symlink_to("till-tls-1")
    served = tls / "served"
    reload = f'cat "{tls}/current/tls.crt" >> "{served}"'

    def roll_out(name, command):
        variables = {"namespace": site.namespace, "dir": str(tls), "reload": command}
        return run_pipeline(site, "pipeline-certificate.yaml", name, **variables)

    status = roll_out("refused", f'{reload} && grep -qx old "{tls}/current/tls.crt"')
    assert status["phase"] == "Failed" and "till-1 could not use till-tls-2" in str(status), status
    assert (os.readlink(tls / "current"), served.read_text()) == ("till-tls-1", f"{certificate}old\n")

    served.unlink()
    status = roll_out("taken", reload)
    assert status["phase"] == "Succeed", status
    assert (served.read_text(), (tls / "current/tls.key").read_text()) == (certificate, key)
    assert (tls / "current/tls.key").stat().st_mode & 0o777 == 0o600
    published = str([site.api.list("Pipeline"), site.api.list("Task"), site.logs()])
    assert key.splitlines()[1] not in published
