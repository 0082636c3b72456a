import pytest

from cloudcore.controllers.neededimages.needs import app_need, images_on, job_need, kept_revisions
from cloudcore.controllers.rollouts.state import NodeRecord, Revision, RolloutState
from cloudcore.controllers.rollouts.status import Outcome
from lab import manifests

NORTH = {"region": "north"}
RAN = {"nodeStatus": [{"nodeName": "till", "imageStatus": [{"image": "app:1"}]}]}


@pytest.mark.parametrize(
    ("template", "status", "labels", "images"),
    [
        ({"nodeNames": ["till"]}, {}, {}, ("app:2",)),
        ({"nodeNames": ["other"]}, {}, NORTH, ()),
        ({"labelSelector": {}}, {}, {}, ("app:2",)),
        ({"labelSelector": {"matchLabels": NORTH}}, {}, NORTH, ("app:2",)),
        ({"labelSelector": {"matchLabels": NORTH}}, {}, {}, ()),
        ({"labelSelector": {"matchLabels": NORTH}}, RAN, {}, ("app:1", "app:2")),
        ({"labelSelector": {"matchLabels": NORTH}}, {"reason": "to stay within 1 MiB, only"}, {}, ("app:2",)),
        ({"labelSelector": {"matchLables": NORTH}}, {}, {}, ("app:2",)),
    ],
)
def test_a_job_needs_what_it_names_and_what_it_has_run(template, status, labels, images):
    job = manifests.prepull_job("job", ["app:2"], **template) | {"status": status}
    assert images_on("till", labels, [job_need(job)]) == images


def test_an_app_needs_its_current_and_its_next_image_where_it_may_run():
    need = app_need(manifests.edge_app("kiosk", "app:2", nodeSelector=NORTH) | {"status": {"image": "app:1"}})
    assert (images_on("till", NORTH, [need]), images_on("till", {}, [need])) == (("app:1", "app:2"), ())


def test_a_revision_that_was_given_up_is_needed_only_while_a_node_has_it():
    outcomes = (
        Outcome.COMPLETE,
        Outcome.COMPLETE,
        Outcome.ROLLED_BACK,
        Outcome.SUPERSEDED,
        Outcome.PROGRESSING,
    )
    revisions = [Revision(number, "", outcome, "") for number, outcome in enumerate(outcomes, 1)]
    state = RolloutState("uid", "", [], revisions, 5, 2, nodes={"till": NodeRecord(4)})
    assert [one.number for one in kept_revisions(state)] == [1, 2, 4, 5]
