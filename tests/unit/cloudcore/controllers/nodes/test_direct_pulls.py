from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from cloudcore.controllers.nodes.direct_pulls import DirectPulls
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.traffic import TrafficMeter
from proto.messages import Report
from proto.work.prepull import PULL_KIND, ImageResult, PullReport


@pytest.fixture
def cloud():
    held, totals = {"job"}, TrafficTotals(TrafficMeter({}), DeviceRegistry())
    desired = SimpleNamespace(frozen=frozenset(), get=lambda _, key: key if key.name in held else None)
    pulls = DirectPulls(desired, totals, Mock())

    def report(*sizes, name="job"):
        images = tuple(ImageResult(True, direct_bytes=size) for size in sizes)
        pulls.on_report("till", Report(PULL_KIND, name, msgspec.json.encode(PullReport(images=images))))
        return totals.direct_bytes("till")

    return SimpleNamespace(held=held, totals=totals, desired=desired, pulls=pulls, report=report)


def test_each_image_is_counted_once_and_only_for_work_that_the_node_has(cloud):
    assert [cloud.report(5), cloud.report(5), cloud.report(9, 0, 20), cloud.report(5)] == [5, 5, 25, 25]
    assert cloud.report(100, name="made-up") == 25
    cloud.held.clear()
    cloud.pulls.check("till")
    assert not cloud.totals.counted_pulls("till") and cloud.report(5, 0, 20) == 25


def test_a_report_waits_while_it_is_not_known_what_work_the_node_has(cloud):
    cloud.report(5)
    cloud.desired.frozen = frozenset({PULL_KIND})
    cloud.held.clear()
    assert cloud.report(5, 20) == 5
    cloud.desired.frozen = frozenset()
    cloud.held.add("job")
    cloud.pulls.on_kinds(())
    assert cloud.totals.direct_bytes("till") == 25
