"""A real etcd and kube-apiserver on loopback, with RBAC on.

No controller manager runs. So nothing collects garbage, a deleted namespace stays Terminating, and no
ServiceAccount is created, so pods are admitted without one.
"""

import base64
import http.client
import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

import yaml

from lab.client import ApiError, Client, Json
from lab.ports import LOOPBACK, is_listening, reserved_port
from lab.process import Command, Process, run
from lab.programs import program
from lab.servers.certificates import LabAuthority
from lab.waiting import until

KUBECTL_ENVIRONMENT = {"KUBERC": "off"}


def kubectl_command(kubeconfig: Path, *arguments: str | Path) -> Command:
    """Stock kubectl, with a discovery cache beside the kubeconfig instead of in the user's home."""
    cache = kubeconfig.parent / "kubectl-cache"
    return [program("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={cache}", *arguments]


def kubectl(
    kubeconfig: Path, *arguments: str | Path, check: bool = True, stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    command = kubectl_command(kubeconfig, *arguments)
    return run(command, check=check, stdin=stdin, environment=KUBECTL_ENVIRONMENT)


class Etcd(Process):
    def __init__(self, folder: Path, port: int, peer_port: int, *, durable: bool = True) -> None:
        self.port = port
        self.url = f"http://{LOOPBACK}:{port}"
        peer_url = f"http://{LOOPBACK}:{peer_port}"
        self._data_dir = folder / "etcd"
        self._member_flags = [
            f"--data-dir={self._data_dir}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        ]
        flags = [
            *self._member_flags,
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer_url}",
            # A single member still waits for an election before it serves. A shorter heartbeat costs idle CPU.
            "--heartbeat-interval=100",
            "--election-timeout=500",
        ]
        if not durable:
            flags.append("--unsafe-no-fsync")
        # etcd 3.4 runs on Arm only when told to.
        super().__init__([program("etcd"), *flags], folder / "etcd.log", {"ETCD_UNSUPPORTED_ARCH": "arm64"})

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def snapshot(self, path: Path) -> None:
        run([program("etcdctl"), f"--endpoints={self.url}", "snapshot", "save", path])

    def restore(self, snapshot: Path) -> None:
        self.kill()
        shutil.rmtree(self._data_dir)
        run([program("etcdctl"), "snapshot", "restore", snapshot, *self._member_flags])
        self.start()

    def compact(self) -> None:
        """Compacts all history. The API server's watch cache keeps its own, until the server restarts."""
        revision = self._call("range", {"key": base64.b64encode(b"/").decode()})["header"]["revision"]
        self._call("compaction", {"revision": revision, "physical": True})

    def _call(self, method: str, body: Json) -> Json:
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=30)) as connection:
            connection.request("POST", f"/v3/kv/{method}", json.dumps(body))
            reply: Json = json.load(connection.getresponse())
        if "error" in reply and "has been compacted" not in reply["error"]:
            raise OSError(f"etcd refused {method}: {reply['error']}")
        return reply


class ApiServer(Process):
    def __init__(self, folder: Path, port: int, etcd: Etcd, api: Client, flags: Sequence[str]) -> None:
        self._api = api
        own_flags = [
            f"--etcd-servers={etcd.url}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={port}",
            f"--tls-cert-file={folder / 'server.crt'}",
            f"--tls-private-key-file={folder / 'server.key'}",
            f"--client-ca-file={folder / 'ca.crt'}",
            f"--service-account-key-file={folder / 'server.key'}",
            f"--service-account-signing-key-file={folder / 'server.key'}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=Node,RBAC",
            # A loopback address is not allowed in Endpoints.
            "--endpoint-reconciler-type=none",
            "--profiling=false",
        ]
        # This flag accumulates when it is repeated, so a later one could not undo it.
        if not any(flag.startswith("--enable-admission") and "ServiceAccount" in flag for flag in flags):
            own_flags.append("--disable-admission-plugins=ServiceAccount")
        # Much of the start is spent collecting garbage.
        environment = {"GOGC": "300"}
        super().__init__(
            [program("kube-apiserver"), *own_flags, *flags], folder / "apiserver.log", environment
        )

    def is_ready(self) -> bool:
        self._api.request_text("GET", "/readyz")
        self._api.request_text("GET", "/api/v1/namespaces/default")
        return True


class Cluster:
    """`apiserver` and `etcd` can be killed and started again; they keep their ports and data.

    One that is not `durable` writes faster, and its etcd must not be killed. The benchmark never uses such a one.
    """

    def __init__(
        self,
        folder: Path,
        *,
        apiserver_flags: Sequence[str] = (),
        authority: LabAuthority | None = None,
        durable: bool = True,
    ) -> None:
        self.folder = folder
        self._apiserver_flags = apiserver_flags
        self._durable = durable
        self._authority = authority or LabAuthority()

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        server = self._authority.issue("kube-apiserver")
        (self.folder / "ca.crt").write_bytes(self._authority.certificate)
        (self.folder / "server.crt").write_bytes(server.certificate)
        (self.folder / "server.key").write_bytes(server.key)
        with ExitStack() as stack:
            self.port, etcd_port, peer_port = (stack.enter_context(reserved_port()) for _ in range(3))
            self.kubeconfig = self.kubeconfig_for("admin", groups=["system:masters"])
            self.api = stack.enter_context(Client(self.kubeconfig))
            self.etcd = stack.enter_context(Etcd(self.folder, etcd_port, peer_port, durable=self._durable))
            self.apiserver = stack.enter_context(
                ApiServer(self.folder, self.port, self.etcd, self.api, self._apiserver_flags)
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def restore(self, snapshot: Path) -> None:
        """Restores what `etcd.snapshot` saved. The API server is restarted, to drop its caches."""
        self.apiserver.kill()
        self.etcd.restore(snapshot)
        self.apiserver.start()

    @contextmanager
    def not_serving(self, *crd_names: str) -> Iterator[None]:
        """Within the block the server answers 404 for these kinds, as it does for a moment after its start."""
        try:
            for name in crd_names:
                self.set_served(name, False)
            yield
        finally:
            for name in crd_names:
                self.set_served(name, True)

    def set_served(self, crd_name: str, served: bool) -> None:
        """Turns the first version of a CRD on or off. Its objects stay in etcd."""
        change = [{"op": "replace", "path": "/spec/versions/0/served", "value": served}]
        path = self.api.path("CustomResourceDefinition", crd_name)
        spec = self.api.request("PATCH", path, change, "application/json-patch+json")["spec"]
        objects = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}?limit=1"

        def is_served() -> bool:
            try:
                self.api.request_text("GET", objects)
            except ApiError as error:
                if error.status != 404:
                    raise
                return False
            return True

        until(lambda: is_served() == served, f"{crd_name} to be {'served' if served else 'unserved'}")

    def kubeconfig_for(self, user: str, *, groups: Sequence[str] = (), port: int | None = None) -> Path:
        """A kubeconfig for a user who may do what RBAC grants. `port` sends it through a relay."""
        pair = self._authority.issue(user, groups)
        credentials = {
            "client-certificate-data": base64.b64encode(pair.certificate).decode(),
            "client-key-data": base64.b64encode(pair.key).decode(),
        }
        return self._write_kubeconfig(user, credentials, port)

    def kubeconfig_for_account(self, namespace: str, name: str) -> Path:
        """A kubeconfig with a token of a ServiceAccount that exists."""
        path = f"{self.api.path('ServiceAccount', name, namespace)}/token"
        issued = self.api.request("POST", path, {"spec": {"expirationSeconds": 24 * 3600}})
        return self._write_kubeconfig(f"{namespace}.{name}", {"token": issued["status"]["token"]}, None)

    def _write_kubeconfig(self, user: str, credentials: Json, port: int | None) -> Path:
        cluster = {
            "server": f"https://{LOOPBACK}:{port or self.port}",
            "certificate-authority-data": base64.b64encode(self._authority.certificate).decode(),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": user, "user": credentials}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            "current-context": "lab",
        }
        path = self.folder / (f"{user}-{port}.kubeconfig" if port else f"{user}.kubeconfig")
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))
        return path

    def grant(self, user: str, rules: Sequence[Json]) -> None:
        """Gives a user these RBAC rules in the whole cluster, in place of those given before."""
        head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": f"lab-{user}"}}
        self.api.apply(head | {"kind": "ClusterRole", "rules": list(rules)})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": f"lab-{user}"}
        subjects = [{"kind": "User", "name": user}]
        self.api.apply(head | {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": subjects})

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        """Runs kubectl as the administrator and returns its output. A non-zero exit raises."""
        return kubectl(self.kubeconfig, *arguments, stdin=stdin).stdout
