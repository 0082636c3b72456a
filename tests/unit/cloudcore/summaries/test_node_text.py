import json

from cloudcore.controllers.nodes.vitals import PendingObject, Vitals, utc_day
from cloudcore.summaries import node_text
from cloudcore.summaries.node_list import row_json
from cloudcore.summaries.node_row import node_row

NOW = 1_800_000_000  # the 15th of a month
NODE = {"metadata": {"name": "till"}}


def row(age=0, **fields):
    return node_row(NODE, Vitals(1, NOW - age, **fields), NOW)


def test_a_state_says_no_more_than_is_known():
    assert node_row(NODE, None, NOW).state == "unknown"
    assert row(connected=True, pending=0).state == "in-step"
    assert row(connected=True, pending=2).state == row(connected=True).state == "pending"
    assert row(connected=True, pending=0, failing=True).state == "failing"
    assert row(age=9999).state == "offline"
    orphan = row(age=600, connected=True, in_step=3, pending=0)
    assert node_text.cells(orphan, NOW)[1:5] == ("unknown", "never", "3?", "0?")


def test_a_metered_node_is_in_sync_between_its_heartbeats():
    shown = row(connected=True, in_step=3, pending=0, last_contact=NOW - 245, heartbeat_seconds=220)
    assert shown.state == "in-step"
    assert "Heartbeat:     every 220s" in node_text.description(shown, NOW)


def test_bytes_of_another_day_or_month_count_as_none():
    for days, expected in ((0, (5, 9)), (1, (0, 9)), (31, (0, 0)), (365, (0, 0))):
        vitals = row(day=utc_day(NOW - days * 86400), bytes_today=5, bytes_this_month=9).vitals
        assert (vitals.bytes_today, vitals.bytes_this_month) == expected


def test_text_from_a_node_cannot_control_a_terminal():
    text = "\x1b[2J\n\x9b"
    pending = (PendingObject(text, text, text, NOW, refusal=text),)
    shown = row(agent=text, last_error=text, work=(text,), pending=3, oldest_pending=pending)
    lines = [*node_text.table([shown], NOW), *node_text.description(shown, NOW), row_json(shown)]
    assert all(line.isprintable() for line in lines)
    assert any(line.endswith("and 2 more") for line in lines)
    assert json.loads(lines[-1])["vitals"]["lastError"] == text


def test_the_table_says_in_sync_where_json_keeps_in_step():
    shown = row(connected=True, in_step=3, pending=0, agent="0.2.0")
    assert [line.split() for line in node_text.table([shown], NOW)] == [
        ["NODE", "STATE", "CONTACT", "IN-SYNC", "PENDING", "AGENT", "TODAY", "MONTH", "BUDGET"],
        ["till", "in-sync", "never", "3", "0", "0.2.0", "0B", "0B", "-"],
    ]
    document = json.loads(row_json(shown))
    assert (document["state"], document["known"]["inStep"]) == ("in-step", 3)
