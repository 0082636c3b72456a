"""Takes any message from a device through to the code that acts on it. `lab.fuzz` runs this as a target.

Before each message, the replica is made to expect one of every type: it has a scan and a batch under way, a
log open, a pod on the node, a status that it owns, and work of every kind running.
"""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cloudcore.controllers.jobs import schedule
from cloudcore.controllers.jobs.kind import Job, JobKind
from cloudcore.controllers.jobs.state import JobState, NodePhase, P, S
from cloudcore.controllers.machines.machine import Operation, OperationKind
from cloudcore.controllers.machines.run import read_outcome
from cloudcore.controllers.machines.spec import MachineSpec
from cloudcore.controllers.pipelines.kind import PipelineKind
from cloudcore.controllers.pipelines.results import results_by_task
from cloudcore.controllers.pipelines.status import task_status
from cloudcore.controllers.prepull.kind import PrePullKind
from cloudcore.desired.state import Assignment
from cloudcore.kube.events import ObjectReference
from cloudcore.kube.resources import Resource
from cloudcore.web.kubelet.usage_history import ContainerId, UsageHistory
from lab.simulation.replica import NODE, NODE_UID, SimulatedReplica
from proto import messages, rpc
from proto.codec import UPWARD, encode
from proto.compression import compress
from proto.errors import ProtocolError
from proto.items import KindInfo, make_item
from proto.json_struct import Json
from proto.messages import Message, ObjectStatus, Report, Request, Status, StreamData, Summary
from proto.streams.logs import LOGS_SERVICE, LogRequest
from proto.streams.usage import ContainerReading, Reading, UsageSample, unpack_sample
from proto.sync import status_overlay
from proto.sync.device_status import StatusOwner
from proto.sync.status_overlay import POD
from proto.work.needed_images import NEEDED_IMAGES_CALL
from proto.work.prepull import KEEP_KIND, PULL_KIND
from proto.work.runs import RUN_KIND, SCRIPT_KIND

_CONFIG_MAP = "v1/ConfigMap"
_TASKS = [{"module": {"name": "shell", "args": "true"}}] * 2
_OPERATION = Operation(OperationKind.CREATE, "1", 1, MachineSpec(create=_TASKS), {}, "create")
_TOKEN_VOLUME = {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
_POD = {
    "metadata": {"namespace": "shop", "name": "app", "uid": "pod-uid", "resourceVersion": "1"},
    "spec": {
        "nodeName": NODE,
        "serviceAccountName": "app",
        "containers": [{"name": "app"}],
        "volumes": [_TOKEN_VOLUME],
    },
}
_MENU = {"metadata": {"namespace": "shop", "name": "menu", "uid": "menu-uid"}}
_CHILLERS = Resource("lab.example/v1", "Chiller", "chillers", True)
_CHILLER = {"metadata": {"namespace": "shop", "name": "one", "uid": "chiller-uid", "resourceVersion": "1"}}
_HEALTHY = messages.Health(kubelet=messages.KubeletHealth.ALIVE)
_SUMMARY = Summary("store", (messages.KindSummary(_CONFIG_MAP, b"differs", 0),))
_SETTLE_SECONDS = 1.5  # long enough for the rations of statuses and events to refill
_SAMPLED_AT = 1_700_000_000_000
_SAMPLE_GAP_MILLIS = 180_000


class UpwardTarget:
    """`outcomes` has what the last message led to in the jobs, by the kind of job."""

    def __init__(self, replica: SimulatedReplica) -> None:
        self.outcomes: dict[str, object] = {}
        self.usage_page = ""
        self._replica = replica
        self._pipelines = PipelineKind(replica.parts.task_writer)
        self._pulls = PrePullKind(replica.parts.leader_api, "kubetether")
        replica.on_message = lambda _: None
        replica.call(self._assign)

    def __call__(self, data: bytes) -> None:
        try:
            message = UPWARD.decode(data)
        except ProtocolError:
            return
        for variant in _with_packed_body(message) if message else ():
            self._handle(variant)

    def _assign(self) -> None:
        desired, items = self._replica.parts.desired, (make_item(POD, _POD), make_item(_CONFIG_MAP, _MENU))
        for item in items:
            desired.register_kind(KindInfo(item.key.kind, "objects", namespaced=True))
            desired.put(item)
        desired.assign(Assignment("the fuzzer"), {NODE}, {item.key for item in items})
        desired.put(chiller := make_item(_CHILLERS.item_kind, _CHILLER))
        self._replica.parts.status_owners.nominate(
            "the fuzzer", _CHILLERS, chiller.key, {StatusOwner(NODE, 1)}
        )

    def _handle(self, message: Message) -> None:
        replica = self._replica
        while NODE not in replica.parts.peers.admitted:
            replica.run_for(5)
            replica.connect()
        replica.call(lambda: self._dispatch(message))
        replica.run_for(_SETTLE_SECONDS)
        if isinstance(message, Report):
            self._apply_report(message)
        elif isinstance(message, StreamData):
            self._apply_sample(message.data)

    def _dispatch(self, message: Message) -> None:
        """Straight to the router, since a new session for each message would be too slow."""
        parts = self._replica.parts
        peer = parts.peers.admitted[NODE]
        peer.sync = None
        parts.router.dispatch(_HEALTHY, NODE)
        if not isinstance(message, Summary):
            parts.router.dispatch(_SUMMARY, NODE)
            parts.devices.by_name[NODE].sync.step()  # type: ignore[union-attr]
        peer.end_streams()
        log = LogRequest("shop", "app", "pod-uid", "app").encode()
        with parts.streams.open(NODE, LOGS_SERVICE, log), suppress(ProtocolError):  # it has the number 1
            parts.router.dispatch(message, NODE)
        peer.wake()

    def _apply_sample(self, data: bytes) -> None:
        """As a usage sample that follows a valid one, so that it gives a rate."""
        try:
            sample = unpack_sample(data)
        except ValueError:
            return
        history, container = UsageHistory(360_000), ContainerId("shop", "app", "pod-uid", "app")
        for one, at in (_sample(0), _SAMPLED_AT), (sample, _SAMPLED_AT + _SAMPLE_GAP_MILLIS):
            history.add(one, lambda _: container, at, at + 1000)
        self.usage_page = history.page(at + 1000, lambda _: True)

    def _apply_report(self, report: Report) -> None:
        if report.kind in self._pulls.work_kinds:
            template = {"images": ["app:1", "app:2"], "nodeNames": [NODE]}
            self._report_to(self._pulls, {"imagePrePullTemplate": template}, report)
        elif report.kind in self._pipelines.work_kinds:
            state = self._report_to(self._pipelines, {"nodeNames": [NODE], "tasks": _TASKS}, report)
            msgspec.json.encode([task_status([NODE], results) for results in results_by_task(state)])
            self.outcomes["EdgeMachine"] = read_outcome(_OPERATION, report)

    def _report_to(self, kind: JobKind[S, P], spec: Json, report: Report) -> JobState[S, P]:
        """What the job's runner then saves must be readable again, and its status must be valid JSON."""
        job = Job(
            ObjectReference(kind.resource, "", "job", "uid"), {}, spec, False, False, False, 1, "", {}, "1"
        )
        state = kind.state_type(*kind.read(job), 0.0)
        schedule.set_nodes(state, [NODE])
        node = state.nodes[NODE]
        node.phase, node.since, node.store = NodePhase.RUNNING, 0.0, "store"
        kind.apply_report(state.spec, node, report, 1.0)
        assert msgspec.json.decode(msgspec.json.encode(state), type=kind.state_type).nodes == state.nodes
        msgspec.json.encode(kind.status(state, ""))
        self.outcomes[kind.resource.kind] = node.phase
        return state


def _with_packed_body(message: Message) -> Iterator[Message]:
    """A fuzzer cannot make valid zstd, so a body is also tried compressed."""
    yield message
    if isinstance(message, Status | ObjectStatus | StreamData):
        yield replace(message, data=compress(message.data))
    elif isinstance(message, Report | Request):
        yield replace(message, body=compress(message.body))


def _sample(millis: int) -> UsageSample:
    """Of a node and a container that have each used one core for that long."""
    reading = Reading(0, millis * 1000, 1024)
    container = ContainerReading("shop", "app", "app", 600_000 + millis, reading)
    return UsageSample(_SAMPLED_AT + millis, reading, [container])


def seed_messages() -> list[Message]:
    """Valid ones, except that their bodies are not compressed."""
    json = msgspec.json.encode
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    running = {"name": "app", "ready": True, "state": {"running": {}}}
    pod_status = {"status": ready | {"phase": "Running", "containerStatuses": [running]}, "finished": True}
    node_status = {"status": ready | {"capacity": {"cpu": "2"}}, "labels": {"kubernetes.io/os": "linux"}}
    problem = {"type": "Problem", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    edits = [["conditions", "Problem", problem, [""]], ["capacity", "example.com/gpu", "1", [""]]]
    task = {
        "phase": "Failed",
        "restarts": 1,
        "attempts": [{"started": 1.5, "error": "e"}],
        "stdout": "o",
        "rc": 1,
    }
    steps = [{"event": event, "action": "Success"} for event in ("Check", "Pull")]
    event = ["1", ["Pod", "shop", "app", "pod-uid", "", "kubelet", "Normal", "Pulled", "ok"], 1, 2, 0]
    ordered_event = ["0123456789abcdef", *event[1:], 500, 250]
    leaves = tuple(messages.Leaf("shop", name, "uid", bytes(32), "2") for name in ("menu", "other"))
    return [
        messages.Hello(1, bytes(32), NODE, "1.0"),
        messages.Close("resync", "bye"),
        messages.Health("full", 1_700_000_000, "silent", 3),
        Report(RUN_KIND, "uid.1", json({"tasks": {1: task}, "ended": True, "failure": "why"})),
        Report(SCRIPT_KIND, "uid", refusal="upgrade it"),
        Report(PULL_KIND, "uid.1", json({"steps": steps, "images": [{"pulled": True, "reason": "r"}]})),
        Report(KEEP_KIND, "uid.1", json({"missing": ["app:1"]})),
        Request(1, rpc.TOKEN_CALL, json(["shop", "app", "pod-uid", "app", [], rpc.DEFAULT_TOKEN_SECONDS])),
        Request(2, rpc.EVENTS_CALL, json([event, ordered_event])),
        Request(3, rpc.CLOCK_CALL),
        Request(4, NEEDED_IMAGES_CALL),
        Status(POD, "shop", "app", "pod-uid", json(pod_status)),
        Status(POD, "shop", "app", "pod-uid", json({"status": {}, "edits": [["message", "", "why", [""]]]})),
        Status(status_overlay.NODE, "", NODE, NODE_UID, json(node_status)),
        Status(status_overlay.NODE, "", NODE, NODE_UID, json(node_status | {"edits": edits})),
        ObjectStatus(0, json({"celsius": -18}), _CHILLERS.item_kind, "shop", "one", "chiller-uid"),
        _SUMMARY,
        messages.Branches(_CONFIG_MAP, (messages.Branch((b"digest", *[b""] * 15), leaves),)),
        messages.Ack(1, (0,)),
        StreamData(1, b"a line\n"),
        StreamData(1, msgspec.msgpack.encode(_sample(_SAMPLE_GAP_MILLIS))),
        messages.StreamEnd(1, "no log"),
        messages.StreamOpen(2, "unknown", True, 4096, b"request"),
        messages.StreamCredit(1, 4096),
        messages.StreamClose(1),
        messages.StreamReset(1, "failed", "no log"),
    ]


def seeds() -> list[bytes]:
    return [encode(message) for message in seed_messages()]
