from cloudcore.controllers.rollouts.edits import Edits


def after_first_read():
    edits = Edits(0)
    edits.on_cache({"a": "1"}, 0)
    edits.on_read({"a": "1"})
    return edits


def test_edits_a_few_seconds_apart_are_read_together():
    edits = after_first_read()
    for now in (100, 102, 104):
        edits.on_cache({"a": str(now)}, now)
        edits.request_read(now)
        assert edits.read_at == now + 3
    assert edits.is_settled({"a": "104"}, 107)


def test_a_stream_of_edits_is_still_read():
    edits = after_first_read()
    for now in range(100, 130):
        edits.on_cache({"a": str(now)}, now)
    assert edits.read_at == 130


def test_an_edit_that_the_cache_has_not_shown_yet_waits_for_those_that_may_follow():
    edits = after_first_read()
    assert not edits.is_settled({"a": "2"}, 100)
    assert edits.is_settled({"a": "2"}, edits.read_at)
    edits.on_read({"a": "2"})
    edits.on_cache({"a": "2"}, 110)
    assert not edits.is_collecting
