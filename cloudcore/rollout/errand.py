"""What a kind of work tells the rollout engine."""

from typing import NamedTuple, Protocol

import msgspec

from cloudcore.kube.api import Json
from cloudcore.kube.events import Reference
from cloudcore.kube.resources import Resource
from cloudcore.rollout.state import P, Rollout, S, Slot
from cloudcore.rollout.terms import Terms
from proto.messages import Report


class Job(NamedTuple):
    """The object that asks for a rollout."""

    reference: Reference
    annotations: dict[str, str]
    spec: Json
    over: bool  # by its status


class Work(NamedTuple):
    """The items that a node holds: while it runs, and in a standing rollout after it has succeeded."""

    running: tuple[str, msgspec.Struct]
    standing: tuple[str, msgspec.Struct] | None = None
    refusal: str = ""  # why no node can be dispatched now


class Errand(Protocol[S, P]):
    resource: Resource
    state_type: type[Rollout[S, P]]
    kinds: frozenset[str]  # of its work items

    def is_over(self, status: Json, /) -> bool: ...

    def read(self, job: Job) -> tuple[Terms, S]:
        """Raises Invalid."""

    async def work(self, spec: S) -> Work: ...

    def absorb(self, spec: S, slot: Slot[P], report: Report, now: float) -> None:
        """Take a node's latest report about its present round. It may be a repeat, or nonsense."""

    def status(self, rollout: Rollout[S, P], note: str) -> Json:
        """`note` is what the rollout waits for, if anything."""

    def refusal_status(self, cause: str) -> Json:
        """For a job that is invalid."""
