"""The lab's cluster of real pods. A World is slow to start, so the tests of a class share one."""

import http.client
from contextlib import closing
from pathlib import Path

import pytest

from lab import namespaces
from lab.ports import is_listening
from lab.process import Process, run
from lab.programs import program
from lab.waiting import LabError, until, until_equal
from lab.world.world import World

NODE_PORT = 32080


def page(address, port=NODE_PORT):
    with closing(http.client.HTTPConnection(address, port, timeout=1)) as connection:
        connection.request("GET", "/")
        return connection.getresponse().read().decode().strip()


@pytest.fixture(scope="class")
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("world")) as world:
        yield world


@pytest.fixture(scope="class")
def machine(world):
    return world.add_machine("one", configuration="maxPods: 17")


@pytest.fixture(scope="class")
def web_pod(world, machine):
    """The name of a pod behind a NodePort Service."""
    world.cluster.kubectl("create", "deployment", "web", f"--image={world.busybox_image}")
    world.cluster.kubectl("create", "service", "nodeport", "web", "--tcp=80:8080", f"--node-port={NODE_PORT}")
    pod = until(lambda: world.api.list("Pod", labels="app=web")[0], "the Deployment's pod")["metadata"][
        "name"
    ]
    until_equal(lambda: page(machine.address), pod, "the pod to answer through its node port")
    return pod


@pytest.mark.isolated
class TestPods:
    def test_the_kubelet_takes_the_given_configuration(self, world, machine):
        assert world.api.get("Node", machine.name)["status"]["capacity"]["pods"] == "17"

    def test_a_pod_reaches_a_service_by_its_name(self, world, web_pod):
        assert world.cluster.kubectl("exec", web_pod, "--", "wget", "-qO-", "http://web").strip() == web_pod

    def test_a_pod_calls_the_api_as_its_service_account(self, world, web_pod):
        # kubectl with no kubeconfig uses the service account and the `kubernetes` Service, and checks the server.
        mounts = {path: path for path in ("/lib", "/lib64") if Path(path).exists()}  # for its loader
        mounts["/host/kubectl"] = str(program("kubectl"))
        container = {
            "name": "ask",
            "image": world.busybox_image,
            "command": ["/host/kubectl", "auth", "whoami", "--output=json"],
            "volumeMounts": [
                {"name": Path(path).name, "mountPath": path, "readOnly": True} for path in mounts
            ],
        }
        volumes = [{"name": Path(path).name, "hostPath": {"path": source}} for path, source in mounts.items()]
        spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes}
        world.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ask"}, "spec": spec})
        until(
            lambda: world.api.get("Pod", "ask")["status"]["phase"] in ("Succeeded", "Failed"),
            "the pod to end",
        )
        assert '"system:serviceaccount:default:default"' in world.cluster.kubectl("logs", "ask")

    def test_a_power_cut_keeps_the_disk_and_the_pod_comes_back(self, machine, web_pod):
        machine.run(["touch", "/run/lost", "/var/lib/kept"])
        machine.power_off()
        assert "httpd" not in run(["busybox", "ps"]).stdout
        machine.power_on()
        assert machine.run(["ls", "/run/lost", "/var/lib/kept"], check=False).stdout == "/var/lib/kept\n"
        until_equal(lambda: page(machine.address), web_pod, "the pod to answer again")


@pytest.mark.isolated
class TestLinks:
    @pytest.fixture
    def one(self, world, tmp_path):
        """A new machine. Its `server` is a web server that it has adopted."""
        one = world.add_bare_machine(f"one-{len(world.machines)}")
        (tmp_path / "index.html").write_text("from one")
        command = ["busybox", "httpd", "-f", "-p", "80", "-h", tmp_path]
        one.server = one.adopt(Process(command, tmp_path / "httpd.log"))
        one.server.start()
        return one

    def reached(self, world, machine):
        with machine.link.inside():
            return [port for port in (world.cluster.port, world.registry.port) if is_listening(port)]

    def test_a_limit_applies_only_to_what_its_own_machine_calls(self, world, one):
        two, ports = world.add_bare_machine("two"), [world.cluster.port, world.registry.port]
        assert self.reached(world, one) == ports

        one.link.limit([world.registry.port])

        assert (self.reached(world, one), self.reached(world, two)) == ([world.registry.port], ports)
        until_equal(lambda: page(one.address, 80), "from one", "the adopted server to answer")
        assert two.run(["busybox", "wget", "-qO-", f"http://{one.address}"]).stdout == "from one"

    def test_a_link_counts_its_ip_packets_at_their_real_size(self, one, tmp_path):
        until_equal(lambda: page(one.address, 80), "from one", "the adopted server to answer")
        (tmp_path / "index.html").write_text("x" * 1_000_000)
        before = one.link.counters()
        page(one.address, 80)
        ip_bytes, packets = (end - begin for begin, end in zip(before, one.link.counters(), strict=True))
        assert packets > 1_000_000 / 1500
        assert 1_000_000 < ip_bytes - 52 * packets < 1_100_000

    def test_a_cut_and_a_limit_survive_a_power_cut(self, world, one):
        one.link.limit([world.registry.port])
        one.link.cut()
        one.power_off()
        assert not one.server.running
        one.power_on()
        assert self.reached(world, one) == []
        with pytest.raises(TimeoutError):
            page(one.address, 80)

        one.link.restore()
        allowed = [world.registry.port]
        until_equal(lambda: self.reached(world, one), allowed, "the link to carry what its limit allows")
        until_equal(lambda: page(one.address, 80), "from one", "the adopted server to answer again")


def test_an_isolated_command_leaves_nothing_behind():
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    script = """
        ip -oneline link | wc -l
        touch /run/left-by-the-lab
        for place in /sys/fs/cgroup/pids /sys/fs/cgroup; do mkdir $place/left-by-the-lab && break; done
        sleep 1000 &
        exit 3
    """
    with namespaces.isolated(["sh", "-c", script]) as command:
        # This returns only once sleep has let go of the output.
        result = run(command, check=False)
        assert list(Path("/sys/fs/cgroup").rglob("kubetether-*/left-by-the-lab"))
    assert (result.returncode, result.stdout) == (3, "1\n")
    assert not Path("/run/left-by-the-lab").exists()
    assert not run(["find", "/sys/fs/cgroup", "-name", "left-by-the-lab"], check=False).stdout


def test_a_world_refuses_to_start_on_the_machine_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lab.world.world.prepare_world", lambda: pytest.fail("it went on to change the network")
    )
    with pytest.raises(LabError, match="isolated"), World(tmp_path):
        pass
