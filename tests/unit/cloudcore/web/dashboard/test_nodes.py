from types import SimpleNamespace

import pytest

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, Vitals
from cloudcore.summaries.node_row import node_row
from cloudcore.web.dashboard.nodes import _row, _tile


def test_the_dashboard_names_the_pause_only_where_it_holds_something_back():
    def problem(pending, pause):
        vitals = Vitals(format=1, written_at=0, connected=True, pending=pending, pause=pause)
        return _tile(node_row({"metadata": {"name": "till-1"}}, vitals, 0)).problem

    assert problem(2, "uid") == "delivery is paused"
    assert problem(2, "") == problem(0, "uid") == ""


@pytest.mark.parametrize(
    ("error", "summary"),
    [
        ("v1/Secret hr/payroll is not delivered: it is too large", "an object is not delivered"),
        ("the store is failing: v1/Secret hr/payroll is damaged", "the store is failing"),
        ("ImagePrePullJob payroll failed: r.test/payroll was not found", "a pre-pull job failed"),
        ("the node closed its session: payroll", "a session ended with an error"),
        ("payroll, in words of a later release", "an error occurred"),
    ],
)
def test_a_failing_node_shows_names_only_to_a_viewer_who_may_read_its_lease(error, summary):
    vitals = Vitals(1, 0, connected=True, failing=True, last_error=error, work=("Pipeline payroll",))
    node = SimpleNamespace(name="till", uid="u", labels={}, budget=None)
    leases = {(LEASE_NAMESPACE, "till"): {"u": vitals}}
    shown, hidden = (_row(node, leases, 0, names=names) for names in (True, False))
    assert (_tile(shown).problem, shown.known.work) == (error, ("Pipeline payroll",))
    assert (_tile(hidden).problem.partition(";")[0], hidden.known.work) == (summary, ("Pipeline",))
    assert "payroll" not in repr(hidden)
