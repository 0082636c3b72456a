"""Pipelines on real devices: which node runs when, and what the Pipeline and its Tasks show."""

import pytest

from support.failure_notices import failure_notices
from support.pipeline_checks import (
    ended,
    hanging_tasks,
    lines,
    phases_of,
    results_of,
    shell,
    start,
    wait_hanging,
    wait_killed,
)
from support.status_checks import ALLOW


@pytest.fixture(scope="module")
def site(module_site):
    module_site.add_edges("a", "b", flags=ALLOW)
    module_site.add_edge("closed")
    return module_site


@pytest.fixture
def note(tmp_path):
    """A command that adds the word and its node's name to a file."""
    return lambda file, word: f"echo {word}-{{{{ node.name }}}} >> {tmp_path}/{file}"


def test_each_task_shows_the_result_of_each_node(site, tmp_path):
    clean = {
        "name": "clean",
        "when": ["usage.stdout | int > 80"],
        "loop": "{{ dirs }}",
        "module": {"name": "command", "args": ["find", "{{ item }}", "-type", "f", "-delete"]},
        "retries": 2,
    }
    rescue = {"name": "note", "module": {"name": "debug", "args": {"msg": "could not clean {{ node.name }}"}}}
    flush = {"name": "flush", "module": {"name": "command", "args": ["true"]}}
    tidy = [
        shell("usage", "echo 91", register="usage"),
        {"block": [clean], "rescue": [rescue], "always": [flush]},
    ]
    (logs := tmp_path / "logs").mkdir()
    (logs / "old").touch()
    uid = start(site, "tidy", tidy, "ab", vars={"dirs": [str(logs)]})

    status, tasks = ended(site, "tidy")
    assert (status["phase"], status["failedDetail"], list(logs.iterdir())) == ("Succeed", [], [])
    assert status["taskResult"] == {"total": 4, "success": 3, "failed": 0, "skipped": 1, "ignored": 0}
    assert [task["spec"]["name"] for task in tasks.values()] == ["usage", "clean", "note", "flush"]
    assert {host: r["stdout"].strip() for host, r in results_of(tasks["usage"]).items()} == {
        "a": "91",
        "b": "91",
    }
    assert tasks["usage"]["metadata"]["ownerReferences"][0]["uid"] == uid


def test_a_barrier_waits_for_every_node(site, note, tmp_path):
    staged = [shell("one", note("staged", "one")), shell("two", note("staged", "two"), barrier=True)]
    start(site, "staged", staged, "ab")
    assert ended(site, "staged")[0]["phase"] == "Succeed"
    assert lines(tmp_path / "staged") == ["one-a", "one-b", "two-a", "two-b"]


def start_failing_on_a(site, note, name, tolerance):
    first = shell("one", note(name, "one") + "; echo out; echo err >&2; [ {{ node.name }} = b ]")
    start(site, name, [first, shell("two", note(name, "two"), barrier=True)], "ab", failureTolerate=tolerance)


def test_a_failure_past_the_tolerance_stops_the_other_nodes(site, note, tmp_path):
    start_failing_on_a(site, note, "strict", "0")
    status, tasks = ended(site, "strict")
    assert (status["phase"], lines(tmp_path / "strict")) == ("Failed", ["one-a"])
    assert phases_of(tasks["one"]) == {"a": "Failed", "b": "Skipped"}
    (failure,) = status["failedDetail"][0]["hosts"]
    assert (failure["host"], failure["stdout"].strip(), failure["stdErr"].strip()) == ("a", "out", "err")
    assert tasks["one"]["status"]["failedDetail"] == [failure]


def test_a_failure_within_the_tolerance_stops_only_its_node(site, note, tmp_path):
    start_failing_on_a(site, note, "lenient", "0.5")
    status, tasks = ended(site, "lenient")
    assert (status["phase"], lines(tmp_path / "lenient")) == ("Succeed", ["one-a", "one-b", "two-b"])
    assert phases_of(tasks["two"]) == {"a": "Skipped", "b": "Success"}


def test_a_tasks_error_is_in_the_pipeline_but_not_in_events_or_the_lease(site):
    leaky = shell("leaky", "{{ node.labels[password] }}")
    uid = start(site, "quoting", [leaky], "a", vars={"password": "hunter2"})
    assert "hunter2" in str(ended(site, "quoting")[0])
    for text in failure_notices(site, uid, "NodeFailed", "a", "Pipeline quoting"):
        assert "tasks[0] failed" in text and "hunter2" not in text


def test_each_attempt_is_a_condition_of_its_task(site, note, tmp_path):
    flaky = (
        f"{note('retried', 'try')}; [ {{{{ node.name }}}} = b ] || [ $(grep -c a {tmp_path}/retried) = 3 ]"
    )
    start(site, "retried", [shell("flaky", flaky, retries=5)], "ab", concurrency=2)
    flaky = ended(site, "retried")[1]["flaky"]["status"]
    assert sorted(lines(tmp_path / "retried")) == ["try-a"] * 3 + ["try-b"]
    assert (flaky["phase"], flaky["restartCount"]) == ("Success", 2)
    assert [{r["host"]: r["phase"] for r in c["hostResults"]} for c in flaky["conditions"]] == [
        {"a": "Failed", "b": "Success"},
        {"a": "Failed"},
        {"a": "Success"},
    ]
    assert all(c["startTimestamp"] <= c["endTimestamp"] for c in flaky["conditions"])


def test_a_node_without_allow_tasks_runs_nothing(site, note, tmp_path):
    start(site, "closed", [shell("one", note("closed", "one")), shell("two", "true")], ["closed"])
    status, tasks = ended(site, "closed")
    assert status["phase"] == "Failed" and "--allow-tasks" in status["reason"]
    assert "--allow-tasks" in tasks["one"]["status"]["failedDetail"][0]["stdErr"]
    assert not (tmp_path / "closed").exists()


def test_no_log_keeps_output_out_of_statuses_and_logs(site):
    start(
        site, "quiet", [shell("hush", "echo $((6000+789))x; echo $((6000+789))x >&2; false", noLog=True)], "a"
    )
    status, tasks = ended(site, "quiet")
    assert status["phase"] == "Failed" and "6789x" not in str([status, tasks, site.logs()])


@pytest.mark.parametrize(
    ("name", "later_tasks", "annotations", "cause"),
    [
        ("module", [{"block": [{"module": {"name": "nope"}}]}], {}, "tasks[1].block[0]"),
        ("field", [shell("two", "true", retrys=1)], {}, "retrys"),
        ("template", [shell("two", "{{ oops")], {}, "tasks[1]"),
        ("keep", [], {"kubetether.io/keep": "true"}, "kubetether.io/keep"),
    ],
)
def test_an_invalid_pipeline_runs_nothing(site, note, tmp_path, name, later_tasks, annotations, cause):
    start(site, name, [shell("one", note("invalid", "one")), *later_tasks], "a", annotations)
    status, _ = ended(site, name)
    assert status["phase"] == "Failed" and cause in status["reason"]
    # The node has had time to run it once a later Pipeline has ended there.
    start(site, f"after-{name}", [shell("one", "true")], "a")
    ended(site, f"after-{name}")
    assert not (tmp_path / "invalid").exists()


def test_a_time_out_kills_the_command(site, tmp_path):
    start(site, "slow", hanging_tasks(tmp_path / "pids"), "a", timeoutSeconds=3)
    status, tasks = ended(site, "slow")
    assert status["phase"] == "Failed" and "timed out" in status["reason"]
    assert [task["status"]["phase"] for task in tasks.values()] == ["Failed", "Skipped"]
    wait_killed(tmp_path / "pids")


def test_deleting_the_pipeline_kills_the_command(site, tmp_path):
    start(site, "deleted", hanging_tasks(tmp_path / "pids"), "a")
    wait_hanging(site, "deleted", tmp_path / "pids")
    site.api.delete("Pipeline", "deleted")
    wait_killed(tmp_path / "pids")
