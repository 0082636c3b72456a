"""All that only the elected replica does.

A change flows one way: an informer puts it in `Wanted`, the hub's sessions carry it to the nodes that want
it, and `Fleet` passes what they ack and report back to the controllers.
"""

import asyncio

from cloudcore.apps.controller import Apps
from cloudcore.hub.hub import Hub
from cloudcore.kube.api import Api
from cloudcore.kube.election import Election
from cloudcore.kube.events import Events
from cloudcore.machines.controller import Machines
from cloudcore.nodes.fleet import Fleet
from cloudcore.nodes.status import NodeStatus
from cloudcore.pipelines.board import Board
from cloudcore.pipelines.errand import Pipelines
from cloudcore.pods.calls import Calls
from cloudcore.pods.events import NodeEvents
from cloudcore.pods.eviction import Eviction
from cloudcore.pods.holdings import Holdings
from cloudcore.pods.statuses import Statuses
from cloudcore.pods.tokens import Tokens
from cloudcore.prepull.errand import PrePull
from cloudcore.rollout.engine import Engine
from cloudcore.settings import Settings
from cloudcore.sight.publisher import Publisher
from cloudcore.sync.controller import SyncController
from cloudcore.sync.wanted import Wanted
from cloudcore.trust.keyring import Keyring
from proto.calls import EVENTS_CALL, TOKEN_CALL

_OFF_THE_BROKER_SECONDS = 6.0  # a new leader has our name there, and we would throw it off


class Leader:
    def __init__(
        self, api: Api, settings: Settings, fleet: Fleet, wanted: Wanted, keyring: Keyring, election: Election
    ) -> None:
        namespace = settings.namespace
        self._election = election
        self._events = Events(api)
        self._hub = Hub(fleet, wanted, keyring, settings, election.leads)
        self._sync = SyncController(api, fleet, wanted, self._events, namespace)
        self._holdings = Holdings(api, fleet, wanted, self._sync.sources, self._events, namespace)
        self._eviction = Eviction(api, self._holdings, self._events)
        self._status = NodeStatus(api, fleet, Publisher(api, fleet, wanted))
        self._statuses = Statuses(api, fleet, wanted)
        self._calls = Calls(
            fleet,
            {TOKEN_CALL: Tokens(api, wanted).answer, EVENTS_CALL: NodeEvents(api, fleet, wanted).answer},
        )
        self._prepull = Engine(PrePull(api, namespace), api, fleet, wanted, self._events, namespace)
        self._machines = Machines(api, fleet, wanted, self._events)
        self._board = Board(api)
        self._pipelines = Engine(Pipelines(self._board), api, fleet, wanted, self._events, namespace)
        self._apps = Apps(api, fleet)
        self._caches = [
            fleet.informer.loaded,
            self._sync.loaded,
            self._prepull.loaded,
            self._pipelines.loaded,
            self._machines.loaded,
        ]

    @property
    def problem(self) -> str | None:
        return (
            self._hub.link.problem if all(c.is_set() for c in self._caches) else "the caches are not loaded"
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(
                self._election.keep(lambda: self._hub.link.rest(_OFF_THE_BROKER_SECONDS)), name="lease"
            )
            tasks.create_task(self._events.run(), name="events")
            tasks.create_task(self._sync.run(), name="sync")
            tasks.create_task(self._prepull.run(), name="prepull")
            tasks.create_task(self._pipelines.run(), name="pipelines")
            tasks.create_task(self._board.run(), name="tasks")
            tasks.create_task(self._machines.run(), name="machines")
            # A session that opened on half-loaded caches would be told to delete what it holds.
            for cache in self._caches:
                await cache.wait()
            tasks.create_task(self._hub.run(), name="hub")
            tasks.create_task(self._status.run(), name="node-status")
            tasks.create_task(self._apps.run(), name="apps")
            tasks.create_task(self._statuses.run(), name="kubelet-status")
            tasks.create_task(self._holdings.run(), name="holdings")
            tasks.create_task(self._eviction.run(), name="eviction")
            tasks.create_task(self._calls.run(), name="calls")
