"""The fixture of tests/e2e/test_workloads.py: a shop with two devices, whose kubelets are not started yet."""

import http.client
from contextlib import closing, contextmanager

from lab.helm import Helm
from lab.manifests import is_ready
from lab.waiting import until_equal
from lab.world.device import DeviceSpec
from lab.world.shop import Shop

NODE_PORT = 32080
ON_TILL = {"kubernetes.io/hostname": "till"}
TOKEN_PATH = "/var/run/secrets/kubernetes.io/serviceaccount/token"
EVICTION_SECONDS = 1
# No test lasts until a periodic sync, so a mounted file changes only if edgecore sees to it.
KUBELET_PERIODS = "{syncFrequency: 1h, nodeStatusUpdateFrequency: 2s, nodeStatusReportFrequency: 5m}"
APISERVER_FLAGS = [
    f"--default-{state}-toleration-seconds={EVICTION_SECONDS}" for state in ("not-ready", "unreachable")
]
CONTROLLER_FLAGS = ["--node-monitor-period=1s", "--node-eviction-rate=10"]


class WorkloadShop(Shop):
    keepers_first_log_line = ""  # before the power cut

    @property
    def till(self):
        return self.devices["till"]

    @property
    def spare(self):
        return self.devices["spare"]

    @property
    def helm(self):
        return Helm(self.site.folder / "helm", self.site.namespace, self.world.cluster.kubeconfig)

    def user_of(self, token):
        head = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "metadata": {}}
        return self.api.create(head | {"spec": {"token": token}})["status"]["user"]

    def page(self, address, port, path="/"):
        """Fetched from the device's own network, so it also works with the link cut."""
        connection = http.client.HTTPConnection(address, port, timeout=1)
        with self.till.machine.link.inside(), closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"{path} answered {response.status}")
            return response.read().decode().strip()

    def kiosk(self):
        return self.page(self.till.machine.address, NODE_PORT)

    def keepers_file(self, path):
        return self.page(self.till.api.get("Pod", "keeper")["status"]["podIP"], 8080, path)

    def keepers_log(self, *flags):
        return self.site.cloudcore("logs", "keeper", *flags).stdout.splitlines()

    def edit_settings(self, text):
        self.api.patch("ConfigMap", "settings", {"data": {"text": text}})
        until_equal(lambda: self.keepers_file("/settings/text"), text, "the edit to reach the mounted file")

    def pod_spec(self, script, **container):
        spec = self.pod("", "till", script)["spec"]
        spec["containers"][0] |= container
        return spec

    def create(self, api_version, kind, name, spec, **metadata):
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        return self.api.create(body)

    def taints(self, node):
        return {(one["key"], one["effect"]) for one in self.api.get("Node", node)["spec"].get("taints", ())}


def kiosk_pods(api):
    return [pod for pod in api.list("Pod") if pod["metadata"]["name"].startswith("kiosk-")]


def lasting_pods(api):
    """The identity and status of the pods that must survive every fault."""
    return {
        pod["metadata"]["name"]: {
            "uid": pod["metadata"]["uid"],
            "deleted": "deletionTimestamp" in pod["metadata"],
            "ready": is_ready(pod),
            "address": pod["status"]["podIP"],
            "container": pod["status"]["containerStatuses"][0]["containerID"],
            "restarts": pod["status"]["containerStatuses"][0]["restartCount"],
        }
        for pod in (api.get("Pod", "keeper"), *kiosk_pods(api))
    }


@contextmanager
def open_shop(folder):
    with WorkloadShop(folder, apiserver_flags=APISERVER_FLAGS, controller_flags=CONTROLLER_FLAGS) as shop:
        options = {"start_kubelet": False, "kubelet_overrides": KUBELET_PERIODS}
        shop.add_devices(DeviceSpec("till", **options), DeviceSpec("spare", **options))
        yield shop
