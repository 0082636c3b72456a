import json

import pytest

from cloudcore.kube.resources import EDGE_APPS, EDGE_MACHINES, PIPELINES, PRE_PULL_JOBS
from cloudcore.summaries.wait_status import NOT_OBSERVED, WaitState, wait_status_of

FAILED_PULL = {"nodeName": "till", "phase": "Failure", "reason": "no such image"}
TOLERATED = "1 of 2 nodes failed, within failureTolerate 0.5 (till: no such image)"
TRUNCATED = "to stay within 1 MiB, only nodes that failed are listed"
DEADLINE = ("Deployment", "False", "ProgressDeadlineExceeded")


def app(*parts):
    return {"conditions": [{"type": t, "status": s, "reason": r, "message": "why"} for t, s, r in parts]}


def pull(phase, done, reason):
    return {"phase": phase, "done": done, "failed": 1, "reason": reason, "nodeStatus": [FAILED_PULL]}


def read(resource, status, generation=1, **metadata):
    obj = {"metadata": {"generation": generation, **metadata}, "status": status | {"observedGeneration": 1}}
    return wait_status_of(resource, obj)


@pytest.mark.parametrize(
    ("resource", "status", "state", "failures"),
    [
        (EDGE_APPS, app(("Ready", "True", "Success")), WaitState.DONE, 0),
        (EDGE_APPS, app(("Prepull", "False", "PullFailed")), WaitState.WAITING, 1),
        (EDGE_APPS, app(DEADLINE), WaitState.FAILED, 1),
        (EDGE_APPS, app(DEADLINE, ("Prepull", "False", "Pulling")), WaitState.WAITING, 1),
        (EDGE_MACHINES, {"phase": "RolledBack", "failure": {"message": "exit 1"}}, WaitState.FAILED, 1),
        (
            PRE_PULL_JOBS,
            {"phase": "Completed", "done": "9/9", "nodeStatus": [FAILED_PULL]},
            WaitState.DONE,
            1,
        ),
    ],
)
def test_a_status_counts_only_for_its_own_generation(resource, status, state, failures):
    progress = read(resource, status)
    assert (progress.state, len(progress.failures)) == (state, failures)
    # Only a continuous job follows an edit.
    assert read(resource, status, 2, annotations={"kubetether.io/keep": "true"}) == NOT_OBSERVED


@pytest.mark.parametrize(
    ("resource", "status", "text"),
    [
        (PRE_PULL_JOBS, {"phase": "Completed", "done": "2/2"}, "2 nodes succeeded"),
        (
            PRE_PULL_JOBS,
            pull("Completed", "2/2", TOLERATED),
            "1 node succeeded, 1 failed (within failureTolerate)",
        ),
        (
            PRE_PULL_JOBS,
            pull("Completed", "2/2", f"{TOLERATED}; {TRUNCATED}"),
            f"1 node succeeded, 1 failed (within failureTolerate); {TRUNCATED}",
        ),
        (
            PRE_PULL_JOBS,
            pull("Failure", "1/3", "1 of 3 nodes failed, past failureTolerate 0 (till: no such image)"),
            "0 nodes succeeded, 1 failed, 2 not finished (more than failureTolerate allows)",
        ),
        (PIPELINES, {"phase": "Failed", "reason": "no such node"}, "no such node"),
        (
            PIPELINES,
            {"phase": "Running", "stage": "1/2", "nodeResult": {"total": 4, "succeeded": 1}},
            "1 of 4 nodes finished; Running, stage 1/2",
        ),
        (
            EDGE_APPS,
            app(("Deployment", "False", "RollingOut"), ("Service", "True", "Applied"))
            | {"message": "0 of 1 pods"},
            "Service ready, Deployment not ready; 0 of 1 pods",
        ),
        (EDGE_MACHINES, {"phase": "Ready"}, "Ready"),
    ],
)
def test_the_text_says_what_the_counts_mean(resource, status, text):
    assert read(resource, status).as_text() == text


def test_json_has_the_released_fields_and_values():
    assert json.dumps(read(PRE_PULL_JOBS, pull("Completed", "2/2", TOLERATED)).as_json()) == (
        f'{{"state": "done", "message": "{TOLERATED}", "done": 2, "total": 2, "unit": "nodes", '
        '"failures": [{"where": "till", "cause": "no such image"}]}'
    )


def test_the_bytes_of_a_job_are_printed_only_if_some_came_over_the_link():
    status = {"phase": "Completed", "done": "2/2"}
    assert "bytesMoved" not in read(PRE_PULL_JOBS, status).as_json()
    progress = read(PRE_PULL_JOBS, status | {"bytesMoved": 9000, "bytesSaved": 20_000_000})
    assert progress.as_text() == "2 nodes succeeded; 8.8 KiB moved over the link, 19.1 MiB saved"
    assert progress.as_json().items() >= {"bytesMoved": 9000, "bytesSaved": 20_000_000}.items()
