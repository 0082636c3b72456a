"""The route of `cloudcore image cost`. Each replica answers for the nodes that it serves.

The body has a line of JSON for each node, as soon as it is known. Planning may take minutes, so empty lines keep
the connection busy.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from cloudcore.controllers.images.access import Logins
from cloudcore.controllers.images.cost import CostEstimator
from cloudcore.controllers.images.node_cost import CostState, NodeCost
from cloudcore.controllers.jobs.options import InvalidJob
from cloudcore.controllers.prepull.kind import PrePullKind
from cloudcore.controllers.prepull.spec import PullSpec, read_secrets
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.ha.shards import ShardBalancer
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import PRE_PULL_JOBS, SECRETS
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes
from cloudcore.trust.keyring import Keyring
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.dashboard.replies import error_response
from cloudcore.web.fair_share import FairShare
from cloudcore.web.forwarding import USER_PARAM, forward_get
from cloudcore.web.pod_access import copy_body
from kubetether.logs import printable
from proto.selectors import Selector
from proto.work.image_names import ImageReference, parse_reference
from proto.work.prepull import PullWork

log = logging.getLogger(__name__)

_MAX_REQUESTS = 8
_NODES_AT_ONCE = 16  # for each request
_KEEP_ALIVE_SECONDS = 15
# An estimate makes cloudcore read the image, as a job does, and its answer names nodes, as a job's status does.
_RIGHT = ResourceAttributes("create", PRE_PULL_JOBS.plural, group=PRE_PULL_JOBS.group)
_MOVED = "no replica of cloudcore serves it at the moment"

_Send = Callable[[NodeCost], None]


class _Question(NamedTuple):
    reference: ImageReference
    selector: Selector
    spec: PullSpec  # of a job for that image


class ImageCostRoute:
    def __init__(
        self,
        nodes: NodeCache,
        auth: DelegatedAuth,
        keyring: Keyring,
        served: ServedShards,
        shards: ShardBalancer,
        jobs: PrePullKind,
        estimator: Callable[[ImageReference, Logins], CostEstimator],
    ) -> None:
        self._nodes = nodes
        self._auth = auth
        self._keyring = keyring
        self._served = served
        self._shards = shards
        self._jobs = jobs
        self._estimator = estimator
        self._requests = FairShare(_MAX_REQUESTS)

    def add_to(self, app: web.Application) -> None:
        app.router.add_get("/v1/image-cost", self._answer, allow_head=False)
        app.on_shutdown.append(self._cancel_requests)

    async def _cancel_requests(self, app: web.Application) -> None:
        self._requests.cancel_all()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        try:
            question = _read_question(request)
            # A replica that forwards a request has already authorized the caller.
            forwarded = self._auth.is_replica(request)
            user = (
                request.query.get(USER_PARAM, "") if forwarded else await self._authorize(request, question)
            )
            if not self._nodes.informer.loaded.is_set():
                raise RequestRefused(
                    503, "Unavailable", "cloudcore has not loaded the Nodes yet", "try again"
                )
            with self._requests.hold(request.task, user, "costs are being worked out"):
                estimator = self._estimator(question.reference, await self._logins(question))
                nodes = [one for one in self._nodes.edges.values() if question.selector.matches(one.labels)]
                if forwarded:
                    nodes = [node for node in nodes if self._served.serves(node.name)]
                return await self._stream(request, user, estimator, nodes)
        except RequestRefused as refused:
            return error_response(refused)

    async def _authorize(self, request: web.Request, question: _Question) -> str:
        caller = await self._auth.identify(request)
        user = await self._auth.authorize(caller, _RIGHT)
        for namespace, name in question.spec.secrets:
            await self._auth.authorize(caller, ResourceAttributes("get", SECRETS.plural, "", namespace, name))
        log.info("%s asks for the cost of %s", printable(user), question.reference)
        return user

    async def _logins(self, question: _Question) -> Logins:
        try:
            work = await self._jobs.work(question.spec)
        except ApiError as error:
            cause = f"cloudcore cannot read the Secret: {error}"
            raise RequestRefused(503, "Unavailable", cause, "check the API server, then try again") from None
        if work.failure:
            cause = work.failure.removeprefix("imageSecrets: ")
            raise RequestRefused(400, "BadRequest", cause, "give --secret a pull Secret for that registry")
        pull = work.running[1]
        assert isinstance(pull, PullWork)
        return pull.logins_for(question.reference)

    async def _stream(
        self, request: web.Request, user: str, estimator: CostEstimator, nodes: list[Node]
    ) -> web.StreamResponse:
        lines = asyncio.Queue[bytes]()

        def send(cost: NodeCost) -> None:
            lines.put_nowait(msgspec.json.encode(cost) + b"\n")

        async def answer_all() -> None:
            by_owner = defaultdict[str | None, list[Node]](list)
            for node in nodes:
                by_owner[
                    None if self._served.serves(node.name) else self._shards.owner_url(node.name)
                ].append(node)
            async with asyncio.TaskGroup() as tasks:
                own = iter(by_owner.pop(None, ()))
                for _ in range(_NODES_AT_ONCE):
                    tasks.create_task(self._estimate(estimator, own, send))
                for url, its_nodes in by_owner.items():
                    tasks.create_task(self._ask_replica(request, str(url), user, estimator, its_nodes, send))
            lines.put_nowait(b"")

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                lines.put_nowait(b"\n")

        async with asyncio.TaskGroup() as tasks:
            writers = [tasks.create_task(answer_all()), tasks.create_task(keep_alive())]
            response = await copy_body(lines.get, request)
            for task in writers:
                task.cancel()
        return response

    async def _estimate(self, estimator: CostEstimator, nodes: Iterable[Node], send: _Send) -> None:
        """Several of these share one iterator."""
        for node in nodes:
            if self._served.serves(node.name):
                send(await estimator.of(node))
            else:
                send(await estimator.upper_bound(node, CostState.UNKNOWN, _MOVED))

    async def _ask_replica(
        self,
        request: web.Request,
        url: str,
        user: str,
        estimator: CostEstimator,
        nodes: list[Node],
        send: _Send,
    ) -> None:
        unanswered, cause = {node.name: node for node in nodes}, _MOVED
        try:
            async with forward_get(request, self._keyring, url, user) as body:
                async for line in body:
                    cost = msgspec.json.decode(line, type=NodeCost) if line.strip() else None
                    if cost and unanswered.pop(cost.name, None):
                        send(cost)
        except RequestRefused as refused:
            cause = str(refused)
        except (aiohttp.ClientError, OSError, ValueError):
            cause = "the replica that serves it stopped answering"
        for node in unanswered.values():
            send(await estimator.upper_bound(node, CostState.UNKNOWN, cause))


def _read_question(request: web.Request) -> _Question:
    image, secrets = request.query.get("image", ""), ",".join(request.query.getall("secret", ()))
    try:
        spec = PullSpec("", (image,), (), 0, read_secrets(secrets))
        return _Question(parse_reference(image), Selector.parse(request.query.get("selector", "")), spec)
    except (InvalidJob, ValueError) as error:
        cause = f"the image, the selector or a Secret is not valid: {printable(str(error))}"
        raise RequestRefused(400, "BadRequest", cause, "correct it") from None
