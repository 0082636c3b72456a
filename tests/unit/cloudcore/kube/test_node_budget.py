from datetime import datetime

import pytest

from cloudcore.kube.node_budget import Budget, parse_budget


@pytest.mark.parametrize(
    ("typed", "budget"),
    [
        ("200MB/month", Budget("200MB/month", 200_000_000, "month")),
        (" 10 mb / Day\n", Budget("10MB/day", 10_000_000, "day")),
        ("1.5GiB per month", Budget("1.5GiB/month", 3 * 2**29, "month")),
        ("64Mi/d", Budget("64MiB/day", 2**26, "day")),
        ("500k daily", Budget("500KB/day", 500_000, "day")),
        ("'1TB/mo'", Budget("1TB/month", 10**12, "month")),
        ("5000 bytes a day", Budget("5000B/day", 5000, "day")),
        ("0/day", Budget("0B/day", 0, "day")),
        ("0MB/day", Budget("0MB/day", 0, "day")),
    ],
)
def test_a_budget_is_read_as_people_type_it(typed, budget):
    assert parse_budget(typed) == parse_budget(budget.text) == budget


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "names no period"),
        ("200MB", "names no period"),
        ("200MB/", "names no period"),
        ("unlimited", "no value stands for no limit"),
        ("-1", "kubectl annotate node NAME kubetether.io/budget-"),
        ("1.000MB/month", "thousands or a fraction"),
        ("200/month", "has no unit"),
        ("1GB/week", "must be day or month"),
        ("1GB/30d", "must be day or month"),
        ("1GB/m", "must be day or month"),
        ("1,5GB/month", "the size must be"),
        ("-1MB/day", "the size must be"),
        ("8Mbit/day", "the size must be"),
        ("/day", "the size must be"),
        ("\x1b[2J/day", "the size must be"),
        ("9" * 100_000 + "/day", "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_an_invalid_budget_allows_nothing_and_says_why(typed, cause):
    budget = parse_budget(typed)
    assert budget.limit_bytes == 0 and cause in budget.error
    assert budget.error.isprintable() and len(budget.error) < 400


@pytest.mark.parametrize(
    ("now", "day_end", "month_end"),
    [
        ("2027-01-31T23:59:59Z", "2027-02-01", "2027-02-01"),
        ("2028-02-28T00:00:00Z", "2028-02-29", "2028-03-01"),
        ("2027-12-01T00:30:00+01:00", "2027-12-01", "2027-12-01"),
        ("2027-12-15T12:00:00Z", "2027-12-16", "2028-01-01"),
    ],
)
def test_a_period_ends_at_midnight_in_utc(now, day_end, month_end):
    for period, end in (("day", day_end), ("month", month_end)):
        found = parse_budget(f"1MB/{period}").period_end(datetime.fromisoformat(now).timestamp())
        assert found.isoformat() == f"{end}T00:00:00+00:00"
