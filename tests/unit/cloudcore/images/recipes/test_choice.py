import itertools

import pytest

from cloudcore.images.recipes import useful_bases
from cloudcore.images.recipes.choice import MAX_BASES
from proto.limits import KIB
from support.recipes import noise, plain_layer, tar_of

APP, MODEL, ICON = noise(300 * KIB, 1), noise(100 * KIB, 2), noise(KIB, 3)


@pytest.fixture
def layer(tmp_path):
    return lambda files, mtime=0: plain_layer(tmp_path, tar_of(files, mtime))


def test_only_bases_that_add_something_are_chosen_and_the_best_is_first(layer):
    target = layer({"app": APP, "model": MODEL, "icon": ICON})
    previous, older = layer({"app": APP}), layer({"app": noise(300 * KIB, 4)})
    model, icon = layer({"elsewhere/weights": MODEL}), layer({"icon": ICON})
    for candidates in itertools.permutations([previous, older, model, icon]):
        assert useful_bases(target, candidates) == [previous, model]
    assert useful_bases(target, [model, previous]) == [previous, model]


def test_an_older_version_under_a_similar_path_is_useful(layer):
    old = layer({"lib/app-1.2.so": noise(300 * KIB, 4)})
    assert useful_bases(layer({"lib/app-1.3.so": APP}), [old]) == [old]


def test_of_equal_bases_every_node_gets_the_same(layer):
    target, one, other = (layer({"app": APP}, mtime) for mtime in range(3))
    assert useful_bases(target, [one, other]) == useful_bases(target, [other, one]) == [min(one, other)]


def test_a_small_layer_is_not_like_another_because_both_end_with_padding(layer):
    assert useful_bases(layer({"settings": b"a"}), [layer({"app": b"b"}), layer({"model": MODEL})]) == []


def test_the_number_of_bases_is_bounded(layer):
    files = {f"{letter}-part": noise(KIB, letter) for letter in "ghijklmnopqr"}
    assert len(useful_bases(layer(files), [layer({path: data}) for path, data in files.items()])) == MAX_BASES
