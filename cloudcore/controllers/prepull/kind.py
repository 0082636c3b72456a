"""The `JobKind` of ImagePrePullJob."""

from contextlib import suppress

from cloudcore.controllers.jobs.kind import Job, JobKind, JobWork
from cloudcore.controllers.jobs.options import JobOptions
from cloudcore.controllers.jobs.state import JobNode, JobState, NodePhase
from cloudcore.controllers.prepull import status
from cloudcore.controllers.prepull.logins import logins_in
from cloudcore.controllers.prepull.progress import PullProgress, apply_report
from cloudcore.controllers.prepull.spec import PullSpec, read_spec
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import PRE_PULL_JOBS, SECRETS
from cloudcore.kube.watch_namespaces import not_watched_message
from proto.json_struct import Json
from proto.messages import Report
from proto.work.image_names import parse_reference
from proto.work.prepull import KEEP_KIND, PULL_KIND, KeepWork, PullWork, RegistryLogin, read_pull_report


class PrePullKind(JobKind[PullSpec, PullProgress]):
    resource = PRE_PULL_JOBS
    state_type = JobState[PullSpec, PullProgress]
    work_kinds = frozenset({PULL_KIND, KEEP_KIND})
    needs_budget = True

    def __init__(self, api: Api, system_namespace: str) -> None:
        self._api = api
        self._system_namespace = system_namespace

    def outcome(self, current: Json, /) -> bool | None:
        return status.outcome(current)

    def read(self, job: Job) -> tuple[JobOptions, PullSpec]:
        return read_spec(job.reference.name, job.spec, job.annotations)

    async def work(self, spec: PullSpec) -> JobWork:
        registries = set()
        for image in spec.images:
            with suppress(ValueError):  # the node reports an invalid name as the result for that image
                registries.add(parse_reference(image).registry)
        logins: dict[str, tuple[RegistryLogin, ...]] = {}
        failure = ""
        for namespace, name in spec.secrets:
            try:
                for registry, login in logins_in(await self._secret(namespace, name), registries):
                    logins[registry] = (*logins.get(registry, ()), login)
            except ValueError as error:
                failure = failure or f"imageSecrets: the Secret {namespace}/{name} {error}"
        pull = PullWork(spec.job, spec.images, spec.checks, spec.retries, logins, spec.pin)
        return JobWork((PULL_KIND, pull), (KEEP_KIND, KeepWork(spec.images)), failure)

    async def _secret(self, namespace: str, name: str) -> Json:
        if namespace == self._system_namespace:
            raise ValueError("is in cloudcore's own namespace, whose Secrets never leave the cluster")
        if not self._api.watches(namespace):
            raise ValueError(f"is not read, because {not_watched_message([namespace])}")
        try:
            return await self._api.get(SECRETS.path(namespace, name))
        except ApiError as error:
            if error.gone:
                raise ValueError("does not exist") from None
            if error.status == 403:
                raise ValueError("may not be read: grant cloudcore `get` on it") from None
            raise

    def apply_report(self, spec: PullSpec, node: JobNode[PullProgress], report: Report, now: float) -> None:
        if report.kind == KEEP_KIND:  # an image has gone from the node, so it pulls again
            if node.phase is NodePhase.SUCCEEDED:
                node.wait_again()
            return
        try:
            apply_report(node, read_pull_report(report.body), len(spec.images), now)
        except ValueError:
            if node.phase is NodePhase.RUNNING:
                node.end(now, "the node's report cannot be read")

    def status(self, job_state: JobState[PullSpec, PullProgress], blocked_by: str) -> Json:
        return status.job_status(job_state, blocked_by)

    def invalid_status(self, cause: str) -> Json:
        return status.invalid_status(cause)
