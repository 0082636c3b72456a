"""A replica whose parts are built and connected as in `cloudcore run`. None of them is running."""

from cloudcore.trust.certificates import Authority
from cloudcore.wiring import Replica
from lab.simulation.replica import SETTINGS


def make_replica(api):
    return Replica(api, SETTINGS, Authority.generate())
