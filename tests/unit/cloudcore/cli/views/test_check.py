import json

import pytest

from cloudcore.checks.result import CheckName, Finding, Fix, Result
from cloudcore.cli.views.check import print_fix, print_report
from kubetether.output import Output

HOSTILE = "\x1b[2J\x9b\npassed"


@pytest.mark.parametrize("output", Output)
def test_text_from_the_cluster_stays_text(capsys, output):
    finding, fix = Finding(HOSTILE, HOSTILE, [HOSTILE]), Fix("a/b", False, HOSTILE)
    print_fix(fix, output)
    print_report([Result(CheckName.RIGHTS, HOSTILE, [finding], [finding], HOSTILE)], [fix], output)

    lines = "".join(capsys.readouterr()).split("\n")
    assert [line for line in lines if not line.isprintable() or line.startswith("passed")] == []
    assert sum("[2J" in line for line in lines) >= 7


def test_a_check_that_was_cut_short_shows_its_findings_and_the_refusal(capsys):
    findings = [Finding("First.", "Mend it."), Finding("Second.", "Mend it.")]
    print_report([Result(CheckName.RIGHTS, findings=findings, refusal="forbidden")], [], Output.table)
    assert capsys.readouterr().out.splitlines() == [
        "failed   rights",
        "  - First.",
        "  - Second.",
        "    Remedy: Mend it.",
        "  - The check could not be finished: forbidden",
        "",
        "2 findings; 1 check could not be made.",
    ]


def test_a_fix_leaves_standard_output_to_the_json(capsys):
    fix = Fix("a/b", True, "Its pods are replaced.")
    print_fix(fix, Output.json)
    print_report([], [fix], Output.json)
    assert json.loads(capsys.readouterr().out)["fixes"][0]["daemonSet"] == "a/b"
