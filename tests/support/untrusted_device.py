"""A device with its own client, which can send what edgecore never would."""

import itertools
import json
from contextlib import contextmanager

from bus.tls import client_context
from edgecore.identity.files import load_identity
from lab.manifests import condition
from lab.waiting import until
from proto.compression import compress
from proto.images import exchange
from proto.messages import (
    Ack,
    Batch,
    Health,
    Reply,
    Request,
    Status,
    StreamClose,
    StreamData,
    StreamOpen,
    Summary,
)
from proto.transport.dialer import SessionOpened
from support.kubelet_checks import FIRST_REPORT
from support.wire_tap import TOPICS, EdgeDialer, tapped

numbers = itertools.count(1)


class Device:
    def __init__(self, site, name, dialer):
        self.name, self.until = name, dialer.until
        self._api, self._dialer = site.api, dialer
        self.session = dialer.next(SessionOpened).session

    def node(self):
        return self._api.get("Node", self.name)

    def send_status(self, obj, status, **more):
        metadata, data = obj["metadata"], compress(json.dumps({"status": status, **more}).encode())
        key = f"v1/{obj['kind']}", metadata.get("namespace", ""), metadata["name"]
        self.session.send(Status(*key, metadata["uid"], data))

    def report_ready(self, status=None, **more):
        """Returns the Node once this is written. A node's statuses are handled in the order of arrival."""
        reason = f"Report{next(numbers)}"
        ready = {"conditions": [{"type": "Ready", "status": "True", "reason": reason}]}
        self.send_status(self.node(), FIRST_REPORT | ready | (status or {}), **more)
        self.until(lambda: condition(self.node(), "Ready").get("reason") == reason, "the Node's status")
        return self.node()

    def names_sent_until(self, last):
        return {put.name for put in self.puts_until(lambda puts: any(put.name == last for put in puts))}

    def puts_until(self, are_all):
        puts = []
        while not are_all(puts):
            batch = self._dialer.next(Batch)
            puts += batch.puts
            self.session.send(Ack(batch.number))
        return puts

    def call(self, name, body):
        self.session.send(Request(next(numbers), name, body))
        return self._dialer.next(Reply).code

    def read_stream(self, service, request):
        """Opens a stream, and returns its data up to its close."""
        number, data = 2 * next(numbers), b""
        self.session.send(StreamOpen(number, service, False, 2**20, request))
        while not isinstance(message := self._dialer.next(StreamData | StreamClose), StreamClose):
            data += message.data
        self.session.send(StreamClose(number))
        return data

    def describe(self, image):
        request = exchange.pack_request(exchange.DescribeImage(image, ("linux/amd64",)))
        return exchange.unpack_answer(
            self.read_stream(exchange.IMAGES_SERVICE, request)[exchange.LENGTH_BYTES :]
        )

    def received(self, kind):
        """The messages of that type that nothing has taken."""
        return [event for event in self._dialer.events if isinstance(event, kind)]

    def ask_token(self, pod):
        metadata = pod["metadata"]
        request = [metadata["namespace"], metadata["name"], metadata["uid"], "app", [], 3600]
        return self.call("token", json.dumps(request).encode())

    def send_event(self, pod):
        metadata = pod["metadata"]
        about = ["Pod", metadata["namespace"], metadata["name"], metadata["uid"], ""]
        series = ["id", [*about, "kubelet", "Normal", "FromDevice", "text"], 1, 0, 0]
        return self.call("events", compress(json.dumps([series]).encode()))


@contextmanager
def connected(site, name, kubelet):
    if name not in site.edges:
        site.add_edge(name, start=False)
    credentials = load_identity(site.edges[name].data_dir).credentials
    with tapped(site, [TOPICS.down(name)], name, client_context(credentials.bundle, credentials)) as tap:
        device = Device(site, name, EdgeDialer(tap, credentials, name, name))
        device.session.send(Health(kubelet=kubelet))
        device.session.send(Summary("store", ()))
        if kubelet:
            device.until(
                lambda: "kubetether.io/kubelet" in device.node()["metadata"]["annotations"], "a kubelet"
            )
            device.report_ready()
            device.until(
                lambda: device.node()["metadata"]["annotations"]["kubetether.io/kubelet"] == "true",
                "the first report to count",
            )
        yield device


def create_pod(api, name, node, **spec):
    token = {"serviceAccountToken": {"path": "token", "expirationSeconds": 3600}}
    spec |= {
        "nodeName": node,
        "serviceAccountName": "app",
        "terminationGracePeriodSeconds": 0,
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "main", "image": "none"}],
        "volumes": [{"name": "token", "projected": {"sources": [token]}}],
    }
    return api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})


def own_pod(site, device, name, **spec):
    """A new pod, once cloudcore has it. It then has every earlier pod too."""
    pod = create_pod(site.api, name, device.name, **spec)
    until(lambda: device.ask_token(pod) == 200, "the pod's token")
    return pod
