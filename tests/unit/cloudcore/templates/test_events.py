"""The Events about a template that thousands of nodes cannot be sent."""

from types import SimpleNamespace

import pytest

from cloudcore.controllers.templates.events import TemplateEvents
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.templates.values import NodeValues
from proto.items import KindInfo
from support.templates import template_item

ITEM = template_item({"text": "{{ node.labels.currency }}"})
NODES = [f"till-{number:04}" for number in range(5000)]


class Fleet:
    def __init__(self):
        self.desired, self.messages = DesiredState(), []
        self.desired.register_kind(KindInfo(ITEM.key.kind, "configmaps", namespaced=True))
        self.desired.put(ITEM)
        self.desired.assign(Assignment("a policy"), {*NODES, "elsewhere"}, {ITEM.key})
        self._events = TemplateEvents(
            self.desired,
            SimpleNamespace(edges={*NODES, "elsewhere"}),
            SimpleNamespace(serves=lambda node: node != "elsewhere"),
            SimpleNamespace(record=lambda _involved, _reason, message: self.messages.append(message)),
        )

    async def label(self, nodes, **labels):
        for node in nodes:
            self.desired.set_values(NodeValues(node, labels))
        await self._events._check(ITEM.key)


@pytest.fixture
def fleet():
    return Fleet()


async def test_one_event_covers_all_nodes_and_only_a_newly_held_node_causes_another(fleet):
    await fleet.label([])
    await fleet.label(NODES[4000:], currency="EUR")
    await fleet.label(NODES[-1:])
    first, second = fleet.messages
    assert first.startswith(
        "not sent to till-0000, till-0001, till-0002, till-0003, till-0004 and 4,995 more: "
    )
    assert second.startswith("not sent to till-4999, till-0000, ") and "the label currency" in second


async def test_nodes_that_are_held_one_by_one_get_a_bounded_number_of_events(fleet):
    await fleet.label(NODES, currency="EUR")
    for node in NODES[:15]:
        await fleet.label([node])
    assert len(fleet.messages) == 10
