import json

from cloudcore.controllers.nodes.traffic import Traffic
from cloudcore.controllers.nodes.vitals import Vitals
from cloudcore.web.dashboard.history import MINUTES, NodeHistory


def test_history_shares_bytes_among_minutes_and_leaves_gaps():
    history = NodeHistory()

    def add_sample(at, total, lag=0.0, day="2026-01-31"):
        history.add_sample(
            "till",
            Vitals(1, at, connected=True, day=day, ip_bytes_this_month=Traffic(total), lag_seconds=lag),
        )

    add_sample(6030, 1000, lag=2)
    add_sample(6090, 1600, lag=0.5)
    add_sample(6030, 1000)  # from a list that the watch overtook
    add_sample(6300, 50, day="2026-02-01")
    add_sample(6310, 80, day="2026-02-01")
    plot = json.loads(json.dumps(history.plot("till", 6360), allow_nan=False))
    assert plot["bytes"] == [300, 300, None, None, None, 80, None]
    assert plot["lag"] == [2, 0.5, None, None, None, 0, None]
    assert history.plot("till", 6300 + MINUTES * 60)["bytes"] == []
    history.keep_only(())
    assert history.plot("till", 6360)["lag"] == []
