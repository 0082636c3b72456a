"""What the leader's parts of all rollouts share."""

from typing import NamedTuple

from cloudcore.controllers.rollouts.staging import Staging
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.state import DesiredState
from cloudcore.ha.presence import DevicePresence
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder


class RolloutContext(NamedTuple):
    api: Api
    nodes: NodeCache
    pause: PauseState
    presence: DevicePresence
    desired: DesiredState
    sources: SourceManager
    staging: Staging
    planned_work: DesiredState
    events: EventRecorder
    system_namespace: str
