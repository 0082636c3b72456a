import json

import msgspec

from cloudcore.controllers.nodes.traffic import MAX_KINDS, Traffic
from cloudcore.controllers.nodes.vitals import VITALS_ANNOTATION, Vitals, as_of, read_vitals
from proto.traffic import Cause


def lease(text):
    return {"metadata": {"annotations": {VITALS_ANNOTATION: text}}}


def test_every_cause_is_stored_and_they_add_up_to_the_total():
    by_cause = {cause: 10**number for number, cause in enumerate([*Cause, "v1/Pod"])}
    traffic = Traffic().plus(by_cause).plus(by_cause)
    stored = read_vitals(lease(msgspec.json.encode(Vitals(1, 0, ip_bytes_this_month=traffic))))
    parts = {kind or cause: count for cause, kind, count in stored.ip_bytes_this_month.parts()}
    assert parts == {cause: 2 * count for cause, count in by_cause.items()}
    assert sum(parts.values()) == traffic.total


def test_kinds_beyond_the_limit_are_counted_together():
    traffic = Traffic().plus({"other": 1} | {f"v1/Kind{number}": 1 for number in range(100)})
    traffic = traffic.plus({"v1/Kind0": 5})
    assert len(traffic.objects) == MAX_KINDS + 1
    assert (traffic.objects["v1/Kind0"], traffic.objects["other"]) == (6, 101 - MAX_KINDS)


def test_the_split_starts_again_each_day_and_month():
    traffic = Traffic().plus({Cause.STATUS: 5})
    vitals = Vitals(1, 0, day="1970-01-01", ip_bytes_today=traffic, ip_bytes_this_month=traffic)
    later = [as_of(vitals, days * 86400) for days in (0, 1, 31)]
    assert [(one.ip_bytes_today.status, one.ip_bytes_this_month.status) for one in later] == [
        (5, 5),
        (0, 5),
        (0, 0),
    ]


def test_the_bytes_that_release_0_1_0_counted_have_an_unknown_cause():
    written = {"format": 1, "writtenAt": 0, "day": "1970-01-01", "bytesToday": 5, "bytesThisMonth": 9}
    vitals = read_vitals(lease(json.dumps(written)))
    assert (vitals.bytes_today, vitals.bytes_this_month) == (5, 9)
    assert (vitals.ip_bytes_today, vitals.ip_bytes_this_month) == (
        Traffic(5, unknown=5),
        Traffic(9, unknown=9),
    )
