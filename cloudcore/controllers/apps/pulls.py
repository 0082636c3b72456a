"""Pulls an app's next image onto its nodes, through an ImagePrePullJob.

A job's nodes are fixed, so a retry, or a node that has come online since, needs a new job with the next number.
Only the nodes that are online and could run the app's pods count. A job is cluster-scoped, so an app cannot be
its owner. Labels tie it to the app instead, and any job that its app is not waiting for is deleted.

An app's author may have no right to such a job. So it takes no more disk than a pod could: it keeps the disk
check, and leaves the image to the kubelet's garbage collection.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cloudcore.controllers.annotations import FAILURE_ANNOTATION, PIN_ANNOTATION
from cloudcore.controllers.apps.children import digest
from cloudcore.controllers.apps.placement import could_run
from cloudcore.controllers.apps.spec import APP_LABEL, App
from cloudcore.controllers.apps.status import PartCondition
from cloudcore.controllers.jobs.budget_waits import WAITING_FOR_BUDGET, describe_waits
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.prepull.status import has_ended
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.ha.presence import DevicePresence
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.informer import Informer, Name
from cloudcore.kube.resources import EDGE_APPS, PRE_PULL_JOBS
from kubetether.backoff import backoff_seconds
from proto.json_struct import Json

_NAMESPACE_LABEL = "kubetether.io/app-namespace"
_CONCURRENCY = 20
_TIMEOUT_SECONDS = 3600
_FIRST_RETRY_SECONDS = 2
_MAX_RETRY_SECONDS = 600
_NO_NODE = "no node matches, has a kubelet, and has no taint that keeps the pods away"


class PullJob(NamedTuple):
    """An ImagePrePullJob that was created for an app."""

    app: Name
    name: str
    uid: str
    nodes: frozenset[str]
    pulled: frozenset[str]
    failures: dict[str, str]  # the cause, by node
    last_failure: str  # that of the previous job
    link_bytes: LinkBytes

    @property
    def name_prefix(self) -> str:
        return self.name.rpartition("-")[0]

    @property
    def number(self) -> int:
        return int(self.name.rpartition("-")[2])


def read_pull_job(job: Json) -> PullJob:
    metadata, status = job["metadata"], job.get("status") or {}
    nodes = frozenset(job["spec"]["imagePrePullTemplate"].get("nodeNames", ()))
    listed = {entry["nodeName"]: entry for entry in status.get("nodeStatus") or ()}
    pulled = {name for name, entry in listed.items() if entry.get("phase") == "Successful"}
    failures = {
        name: entry.get("reason", "") for name, entry in listed.items() if entry.get("phase") == "Failure"
    }
    if has_ended(status):  # a rejected job lists no node, and a truncated status only those that failed
        if status.get("phase") == "Completed" or status.get("failed") == len(failures):
            pulled |= nodes - failures.keys()
        else:
            failures |= dict.fromkeys(nodes - listed.keys(), status.get("reason", ""))
    app = (metadata["labels"][_NAMESPACE_LABEL], metadata["labels"][APP_LABEL])
    last_failure = metadata.get("annotations", {}).get(FAILURE_ANNOTATION, "")
    return PullJob(
        app,
        metadata["name"],
        metadata["uid"],
        nodes,
        frozenset(pulled),
        failures,
        last_failure,
        LinkBytes.from_status(status),
    )


@dataclass
class _Retry:
    job_uid: str = ""
    retry_at: float = 0.0


class ImagePuller:
    """`wake(app, delay_seconds)` asks for a reconcile of the app."""

    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        pause: PauseState,
        presence: DevicePresence,
        events: EventRecorder,
        enqueue: Callable[[Name, float], None],
    ) -> None:
        self.informer = Informer(
            api,
            PRE_PULL_JOBS,
            read_pull_job,
            self._job_changed,
            on_state=self._enqueue_waiting,
            label_selector=f"{APP_LABEL},{_NAMESPACE_LABEL}",
        )
        self._api = api
        self._nodes = nodes
        self._pause = pause
        self._presence = presence
        self._events = events
        self._enqueue = enqueue
        self._waiting: dict[Name, _Retry] = {}

    def on_device(self, _name: str) -> None:
        self._enqueue_waiting()

    def on_node(self, _old: Node | None, _new: Node | None) -> None:
        self._enqueue_waiting()

    def on_pause(self) -> None:
        self.informer.replay()

    def _job_changed(self, old: PullJob | None, new: PullJob | None) -> None:
        for pull in filter(None, (old, new)):
            self._enqueue(pull.app, 0)

    def _enqueue_waiting(self) -> None:
        for name in self._waiting:
            self._enqueue(name, 0.5)

    async def advance(self, app: App) -> PartCondition:
        """The condition is met once the image is on every matching node that is online, and at least one is."""
        name, image = (app.namespace, app.name), app.spec.image
        retry = self._waiting.setdefault(name, _Retry())
        if not self.informer.loaded.is_set():
            problem = self.informer.problem
            return PartCondition(
                False, "Pending", problem.message if problem else "reading the pre-pull jobs"
            )
        own = (pull for pull in self._jobs_of(name) if pull.name_prefix == _name_prefix(app))
        pull = max(own, key=lambda pull: pull.number, default=None)
        await self._delete_jobs(name, keep=pull)

        labels = app.spec.node_labels
        matching = {node.name for node in self._nodes.edges.values() if could_run(node, labels)}
        online = set(filter(self._presence.is_connected, matching))
        if not online:
            cause = f"none of the {len(matching)} matching nodes is online" if matching else _NO_NODE
            return PartCondition(False, "NoNodeOnline", f"{image} cannot be pulled yet: {cause}")
        if pull is None:
            await self._create_job(app, 1, online, "")
            return _pulling(image, 0, len(online), "")

        done, failed = online & pull.pulled, sorted(online & pull.failures.keys())
        failure = f"{failed[0]}: {pull.failures[failed[0]]}" if failed else ""
        now, unfinished = time.monotonic(), (online & pull.nodes) - done - pull.failures.keys()
        waits = {node: cause for node in unfinished if (cause := self._nodes.edges[node].budget_wait)}
        if done == online:
            if not any(map(self._presence.is_unseen, matching - pull.pulled)):
                self._record_bytes(app, pull)
                return PartCondition(True, "Pulled")
        elif (
            unfinished == waits.keys() and online - done - unfinished
        ):  # only a new job helps the other nodes
            if failed and retry.job_uid != pull.uid:
                retry.job_uid, retry.retry_at = pull.uid, now + retry_seconds(pull.number)
            if failed and now < retry.retry_at:
                self._enqueue(name, retry.retry_at - now)
            else:
                # The set only grows, so nodes that come and go cannot cause endless jobs.
                await self._create_job(app, pull.number + 1, online | (pull.nodes & matching), failure)
        return _pulling(image, len(done), len(online), failure or pull.last_failure, describe_waits(waits))

    def _record_bytes(self, app: App, pull: PullJob) -> None:
        """The job is about to be deleted, and its figures with it."""
        if words := pull.link_bytes.words():
            reference = ObjectReference(EDGE_APPS, app.namespace, app.name, app.uid)
            self._events.record(reference, "Pulled", f"{app.spec.image}: {words}", warning=False)

    async def end(self, name: Name) -> None:
        """Deletes the jobs of an app that waits for no image, or no longer exists."""
        self._waiting.pop(name, None)
        await self._delete_jobs(name, keep=None)

    def _jobs_of(self, name: Name) -> list[PullJob]:
        return [pull for pull in self.informer.objects.values() if pull.app == name]

    async def _create_job(self, app: App, number: int, nodes: set[str], last_failure: str) -> None:
        secrets = (f"{app.namespace}/{secret.name}" for secret in app.spec.image_pull_secrets)
        template = {
            "images": [app.spec.image],
            "nodeNames": sorted(nodes),
            "imageSecrets": ",".join(secrets),
            "checkItems": ["disk"],
            "concurrency": _CONCURRENCY,
            "failureTolerate": "0",
            "timeoutSeconds": _TIMEOUT_SECONDS,
        }
        failure = {FAILURE_ANNOTATION: last_failure} if last_failure else {}
        metadata = {
            "name": f"{_name_prefix(app)}-{number}",
            "labels": {APP_LABEL: app.name, _NAMESPACE_LABEL: app.namespace},
            "annotations": {PIN_ANNOTATION: "false"} | failure,
        }
        head = {"apiVersion": PRE_PULL_JOBS.api_version, "kind": PRE_PULL_JOBS.kind, "metadata": metadata}
        try:
            await self._api.create(PRE_PULL_JOBS.path(), head | {"spec": {"imagePrePullTemplate": template}})
        except ApiError as error:
            if error.status != 409:  # our own, which the cache does not show yet
                raise

    async def _delete_jobs(self, name: Name, *, keep: PullJob | None) -> None:
        if self._pause.active:
            return  # the app may not be restored yet
        for pull in self._jobs_of(name):
            if keep is None or pull.uid != keep.uid:
                try:
                    await self._api.delete(PRE_PULL_JOBS.path(name=pull.name), uid=pull.uid)
                except ApiError as error:
                    if not error.gone:
                        raise


def retry_seconds(number: int) -> float:
    """The delay after the job with this number has failed. The documented delays have no jitter."""
    return backoff_seconds(number, _FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS, jitter=0)


def _name_prefix(app: App) -> str:
    return f"{app.name}-{digest([app.uid, app.spec.image, app.spec.image_pull_secrets])}"


def _pulling(image: str, done: int, online: int, failure: str, budget_waits: str = "") -> PartCondition:
    progress = "; ".join(filter(None, [f"{image} is on {done} of {online} online nodes", budget_waits]))
    if failure:
        return PartCondition(False, "PullFailed", f"{progress}, and the pull will be retried; {failure}")
    return PartCondition(False, WAITING_FOR_BUDGET if budget_waits else "Pulling", progress)
