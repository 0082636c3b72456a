import pytest

from cloudcore.controllers.annotations import ANNOTATIONS_BY_KIND, warning_for
from cloudcore.install.crds import load_crds
from cloudcore.kube.resources import PIPELINES, TASKS


def test_the_table_has_every_kind():
    assert {crd["spec"]["names"]["kind"] for crd in load_crds()} <= {
        resource.kind for resource in ANNOTATIONS_BY_KIND
    }


@pytest.mark.parametrize(
    "name", ["kubetether.io/Pause", "kubetether.io/paused", "kubeteher.io/pause", "kubetether.com/pause"]
)
def test_a_misspelling_is_corrected(name):
    assert warning_for(PIPELINES, name).endswith("did you mean kubetether.io/pause?")
    assert warning_for(TASKS, name).endswith("kubetether.io/pause is for Pipeline, EdgeRollout")


@pytest.mark.parametrize(
    "name", ["kubernetes.io/change-cause", "kubeedge.io/pause", "meta.helm.sh/release-name", "pause"]
)
def test_the_annotations_of_others_get_no_warning(name):
    assert warning_for(PIPELINES, name) == ""
