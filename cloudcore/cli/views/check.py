"""The output of `cloudcore check`."""

import dataclasses
import json
import sys
from collections.abc import Iterator

from cloudcore.checks.result import CheckName, Finding, Fix, Result, Verdict
from cloudcore.summaries.wait_status import plural
from kubetether.logs import printable
from kubetether.output import Output
from proto.json_struct import Json

_MAX_LINE_LENGTH = 2000
_NAME_WIDTH = max(map(len, CheckName))
_VERDICT_WIDTH = max(map(len, Verdict))
_MAY_BE_REVERTED = "An add-on manager, an operator or Helm may revert this. Set the affinity there too."


def print_fix(fix: Fix, output: Output) -> None:
    if fix.pod:
        line = f"Pod {fix.pod} {'is deleted' if fix.fixed else 'was not deleted'}. {fix.message}"
    elif fix.fixed:
        line = f"DaemonSet {fix.daemon_set} is now kept off edge Nodes. {fix.message} {_MAY_BE_REVERTED}"
    else:
        line = f"DaemonSet {fix.daemon_set} was not changed. {fix.message}"
    print(printable(line, _MAX_LINE_LENGTH), file=sys.stderr if output is Output.json else None, flush=True)


def print_report(results: list[Result], fixes: list[Fix], output: Output) -> None:
    if output is Output.json:
        changed = [
            {"daemonSet": fix.daemon_set, "pod": fix.pod, "fixed": fix.fixed, "message": fix.message}
            for fix in fixes
        ]
        print(json.dumps({"checks": [_as_json(result) for result in results], "fixes": changed}, indent=2))
        return
    lines = [*([""] if fixes else []), *(line for result in results for line in _lines(result))]
    print(
        *(printable(line, _MAX_LINE_LENGTH) for line in [*lines, "", _total(results)]), sep="\n", flush=True
    )


def _as_json(result: Result) -> Json:
    return {
        "name": result.name,
        "verdict": result.verdict,
        "summary": result.summary,
        "refusal": result.refusal,
        "findings": [dataclasses.asdict(finding) for finding in result.findings],
        "notes": [dataclasses.asdict(note) for note in result.notes],
    }


def _lines(result: Result) -> Iterator[str]:
    yield f"{result.verdict:<{_VERDICT_WIDTH}}  {result.name:<{_NAME_WIDTH}}  {result.summary}".rstrip()
    yield from _entries("-", result.findings)
    yield from _entries("- Note:", result.notes)
    if result.refusal:
        yield f"  - The check could not be finished: {result.refusal}"


def _entries(mark: str, findings: list[Finding]) -> Iterator[str]:
    """Findings in a row that share a remedy show it once."""
    for finding, following in zip(findings, [*findings[1:], None], strict=False):
        yield f"  {mark} {finding.message}"
        if following is None or following.remedy != finding.remedy:
            yield f"    Remedy: {finding.remedy}"


def _total(results: list[Result]) -> str:
    found = sum(len(result.findings) for result in results)
    parts = [plural(found, "finding") if found else "No findings"]
    if unknown := sum(bool(result.refusal) for result in results):
        parts.append(f"{plural(unknown, 'check')} could not be made")
    if skipped := sum(result.verdict is Verdict.SKIPPED for result in results):
        parts.append(f"{plural(skipped, 'check')} skipped")
    return "; ".join(parts) + "."
