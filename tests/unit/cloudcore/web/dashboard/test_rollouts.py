from types import SimpleNamespace

from cloudcore.web.dashboard.rollouts import RolloutViews

NO_ROLLOUTS = SimpleNamespace(read=lambda *_: {})


def test_a_namespace_that_is_not_watched_is_not_shown_as_empty():
    views = RolloutViews({"shop"})
    assert views.rollouts(NO_ROLLOUTS, "shop") == views.rollouts(NO_ROLLOUTS) == ({}, {})
    for view in (views.rollouts(NO_ROLLOUTS, "bank"), views.rollout(NO_ROLLOUTS, "bank", "tills")):
        assert "does not watch the namespace bank" in view.head["missing"]
