import pytest

from cloudcore.controllers.jobs.budget_waits import describe_waits, may_wait_for_image, node_reason

RUNNING, DONE = {"state": {"running": {}}}, {"state": {"terminated": {"exitCode": 0}}}


def waiting(reason):
    return {"state": {"waiting": {"reason": reason}}}


@pytest.mark.parametrize(
    ("first", "containers", "expected"),
    [
        ([], [], False),
        ([], [RUNNING], False),
        ([], [RUNNING, waiting("ImagePullBackOff")], True),
        ([], [waiting("ContainerCreating")], True),
        ([], [waiting("ErrImagePull"), waiting("CrashLoopBackOff")], False),
        ([DONE], [waiting("PodInitializing")], True),
        ([waiting("ErrImagePull")], [waiting("PodInitializing")], True),
        ([RUNNING], [waiting("PodInitializing")], False),
        ([RUNNING | {"ready": True}], [waiting("PodInitializing")], True),
    ],
)
def test_a_pod_may_wait_for_an_image_only_if_nothing_else_holds_it_up(first, containers, expected):
    assert may_wait_for_image({"initContainerStatuses": first, "containerStatuses": containers}) is expected


def test_the_waits_are_counted_and_one_cause_is_named():
    assert describe_waits({}) == ""
    causes = {"b": "too large", "a": node_reason("it is used")}
    assert describe_waits(causes) == "2 nodes wait for their budgets (a: it is used)"
