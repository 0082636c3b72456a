from lab.chaos.rounds import Copy, Rounds

OLD, EDITED, NEW = Copy(0, 0), Copy(0, 1), Copy(1, 1)


def two_rounds():
    rounds = Rounds()
    rounds.begin({"edited": OLD, "deleted": OLD})
    rounds.begin({"edited": EDITED, "created": NEW})
    return rounds


def test_a_round_is_allowed_only_as_far_as_it_was_released_even_after_a_later_one():
    rounds = two_rounds()
    assert [bool(rounds.judge_copy(wave, "edited", EDITED)) for wave in (1, 2, 3)] == [False, True, True]
    rounds.release(2)
    rounds.begin({"edited": Copy(0, 2)})
    rounds.release(3)
    assert [bool(rounds.judge_copy(wave, "edited", EDITED)) for wave in (1, 2, 3)] == [False, False, True]
    assert not rounds.judge_copy(3, "edited", OLD)


def test_an_object_may_go_only_where_a_round_without_it_was_released():
    rounds = two_rounds()
    assert not rounds.judge_change(1, "deleted", OLD, None)
    assert rounds.judge_change(2, "deleted", OLD, None)
    assert rounds.judge_change(1, "edited", OLD, None)
    rounds.begin({"deleted": Copy(2, 2)})
    rounds.release(2)
    assert not rounds.judge_change(2, "deleted", OLD, None)


def test_a_node_may_go_back_only_after_an_undo():
    rounds = two_rounds()
    assert rounds.judge_change(1, "edited", EDITED, OLD) and rounds.judge_change(1, "created", NEW, None)
    rounds.undo()
    assert not rounds.judge_change(1, "edited", EDITED, OLD)
    assert not rounds.judge_change(1, "created", NEW, None)
    rounds.begin({"edited": Copy(0, 2)})
    assert rounds.judge_change(1, "edited", Copy(0, 2), OLD)
