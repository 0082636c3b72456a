import itertools
import json
import secrets

import msgspec
import pytest
import zstandard

from cloudcore.controllers.jobs.state_secret import _pack
from cloudcore.controllers.prepull.kind import PrePullKind
from cloudcore.controllers.prepull.status import job_status
from proto.messages import Report
from proto.work.prepull import PULL_KIND, PullAction, PullEvent, PullState, advance
from support.job_states import prepull_state, start

CHECKED = {"event": "Check", "action": "Success"}
PULLED = {"event": "Pull", "action": "Success"}


def report(state, node, steps, images=()):
    body = json.dumps({"steps": steps, "images": images}).encode()
    PrePullKind(None, "kubetether").apply_report(
        state.spec, state.nodes[node], Report(PULL_KIND, "", body), 1.0
    )


def test_the_state_machine_allows_nine_transitions_and_none_out_of_an_end():
    allowed = {
        move: after
        for move in itertools.product(PullState, PullEvent, PullAction)
        if (after := advance(*move))
    }
    assert len(allowed) == 9
    assert {state for state, _, _ in allowed} == {PullState.INIT, PullState.CHECKING, PullState.PULLING}
    assert advance("", "Init", "Success") == PullState.CHECKING


def test_a_repeated_late_or_disordered_report_changes_nothing():
    state = prepull_state("a")
    start(state.nodes["a"])
    report(state, "a", [PULLED], [{"pulled": True}])
    assert job_status(state, "")["status"][0]["nodeStatus"]["state"] == "Checking"
    report(state, "a", [CHECKED, PULLED], [{"pulled": True}])
    done = job_status(state, "")
    assert (done["state"], done["phase"], done["done"]) == ("Successful", "Completed", "1/1")
    report(state, "a", [CHECKED])
    report(state, "a", [CHECKED, {"event": "Pull", "action": "Failure"}], [{"pulled": False}])
    assert job_status(state, "") == done


def test_unreadable_image_results_still_move_the_node():
    state = prepull_state("a")
    start(state.nodes["a"])
    report(state, "a", [CHECKED, PULLED], [{"pulled": "perhaps"}, 7])
    assert job_status(state, "")["nodeStatus"][0]["phase"] == "Successful"


def over_link(moved_bytes, saved_bytes):
    return {"pulled": True, "reason": "pulled", "movedBytes": moved_bytes, "savedBytes": saved_bytes}


def bytes_in(entry):
    return entry.get("bytesMoved"), entry.get("bytesSaved")


def test_the_bytes_are_shown_for_each_image_each_node_and_the_job():
    state = prepull_state("abc", ["app:1", "db:1"])
    results = {
        "a": [over_link(2048, 3 << 20), over_link(100, 0)],
        "b": [over_link(1, 2), {"pulled": True}],
        "c": [{"pulled": True, "reason": "pulled", "directBytes": 9}] * 2,
    }
    for name, images in results.items():
        start(state.nodes[name])
        report(state, name, [CHECKED], images[:1])
        report(state, name, [CHECKED, PULLED], images)
    status = job_status(state, "")
    assert bytes_in(status) == (2149, (3 << 20) + 2)
    for nodes in (status["nodeStatus"], [one["nodeStatus"] for one in status["status"]]):
        assert list(map(bytes_in, nodes)) == [(2148, 3 << 20), (1, 2), (None, None)]
    for node in (status["nodeStatus"][0], status["status"][0]):
        assert list(map(bytes_in, node["imageStatus"])) == [(2048, 3 << 20), (100, 0)]
        assert node["imageStatus"][0]["reason"] == "pulled; 2.0 KiB moved over the link, 3.0 MiB saved"
    assert status["nodeStatus"][2]["imageStatus"][0] == {
        "image": "app:1",
        "status": "True",
        "reason": "pulled",
    }


def test_the_totals_outlast_the_detail_in_the_status_and_in_the_saved_state():
    names = [f"till-{number}.north.example.com" for number in range(5000)]
    state = prepull_state(names, [f"app:{number}" for number in range(10)])
    for name in names:
        start(state.nodes[name])
        images = [over_link(3, 7) | {"reason": secrets.token_hex(30)} for _ in range(10)]
        report(state, name, [CHECKED, PULLED], images)
    restored = msgspec.json.decode(zstandard.decompress(_pack(state)), type=PrePullKind.state_type)
    assert not any(node.progress for node in restored.nodes.values())
    status = job_status(restored, "")
    assert "1 MiB" in status["reason"] and bytes_in(status) == (150_000, 350_000)


def test_no_report_makes_a_total_that_the_api_server_refuses():
    state = prepull_state([f"till-{number}" for number in range(1400)])
    for node in state.nodes.values():
        node.moved_bytes = 100 * (2**46 - 1)
    assert job_status(state, "")["bytesMoved"] < 2**63


@pytest.mark.parametrize(("failing", "listed"), [(50, 50), (5000, 1000)])
def test_status_and_state_fit_at_5000_nodes_and_10_images(failing, listed):
    names = [f"till-{number}.store-{number // 4}.north.example.com" for number in range(5000)]
    images = [f"registry.example.com/shop/application-{number}:1.2.3" for number in range(10)]
    state = prepull_state(names, images)
    for number, name in enumerate(names):
        start(state.nodes[name])
        results = [{"pulled": number >= failing, "reason": f"<{secrets.token_hex(30)}>"} for _ in images]
        last = (
            PULLED if number >= failing else {"event": "Pull", "action": "Failure", "reason": "no such host"}
        )
        report(state, name, [CHECKED, last], results)
    status = job_status(state, "")
    assert len(msgspec.json.encode(status)) < 2**20
    assert (status["done"], status["failed"]) == ("5000/5000", failing)
    assert "1 MiB" in status["reason"]
    failures = [node for node in status["nodeStatus"] if node["phase"] == "Failure"]
    assert len(failures) >= listed
    assert all(node["reason"] == "no such host" for node in failures)
    assert len(_pack(state)) < 2**20
    assert job_status(state, "")["phase"] == status["phase"]
