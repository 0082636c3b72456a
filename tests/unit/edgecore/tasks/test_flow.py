"""The control flow of a run: real commands and a real store, on a device with no link."""

from pathlib import Path

from lab.chaos.damage import damage_byte_of_open_store
from lab.waiting import eventually
from proto.items import make_item
from proto.sync.changes import Changes
from support.task_device import phases, say, shell, words


async def test_conditions_loops_and_registered_results(device):
    tasks = [
        shell("echo noise >&2; printf '{{ '{{' }} 6 * 7 }}'", register="first"),
        say("{{ first.stdout }} {{ node.name }} {{ node.labels.shop }} {{ facts.os }} {{ vars.dirs[0] }}"),
        shell("printf {{ item }}", loop="{{ dirs }}", when=["item != 'b'"], register="each"),
        say("{{ each.results | map(attribute='stdout') | join(',') }} {{ each.results[1].skipped }}"),
        shell("exit {{ item.rc }}", loop=[{"rc": 3}, {"rc": 0}], register="mixed", ignoreError=True),
        shell("exit 1", when=["false"], register="never"),
        say(
            "{{ mixed.results | map(attribute='rc') | join(',') }} {{ mixed is failed }} {{ never is skipped }}"
        ),
        shell("exit 1", failedWhen=["result.rc > 1"]),
        shell("echo bad", failedWhen=["'bad' in result.stdout"], ignoreError=True),
        say("no", loop="{{ absent }}", when=["absent is defined"]),
        say("no", loop="{{ node.name }}", register="wrong", ignoreError=True),
        say("no", loop="{{ range(10001) | list }}", ignoreError=True),
        say("no", when=["misspelt"], name="last"),
        say("no"),
    ]
    report = await device.run("a", tasks, {"dirs": ["a", "b", "c"]})
    assert phases(report) == (
        "Success Success Success Success Ignored Skipped Success Success Ignored Skipped "
        "Ignored Ignored Failed Skipped"
    )
    said = [report.tasks[number].stdout.strip() for number in (1, 3, 6)]
    assert said == ["{{ 6 * 7 }} till north linux a", "a,,c True", "3,0 True True"]
    assert report.tasks[4].attempts[0].error == "1 of 2 items failed, first item 1: exit code 3"
    assert "not a list" in report.tasks[10].attempts[0].error
    assert "10,000" in report.tasks[11].attempts[0].error
    assert report.failure.startswith("tasks[12] (last): when:")
    assert "misspelt" in report.failure


async def test_blocks_run_rescue_after_a_failure_and_always_in_any_case(device):
    ok, bad = shell("true"), shell("false")
    tasks = [
        {"block": [ok], "rescue": [ok], "always": [ok]},
        {"block": [ok], "rescue": [ok], "always": [ok], "when": ["false"]},
        {"block": [{"block": [bad, ok], "always": [ok]}, ok], "rescue": [ok], "always": [ok]},
        {"block": [bad], "rescue": [bad, ok], "always": [ok]},
        {"block": [ok], "always": [ok]},
    ]
    report = await device.run("a", tasks)
    assert phases(report) == (
        "Success Skipped Success Skipped Skipped Skipped Failed Skipped Success Skipped Success Success "
        "Failed Failed Skipped Success Skipped Skipped"
    )
    assert [number for number, task in report.tasks.items() if task.rescued] == [6]
    assert report.failure.startswith("tasks[3].rescue[0]")


async def test_a_failure_in_always_fails_the_block(device):
    report = await device.run("b", [{"block": [shell("true")], "always": [shell("false")]}, shell("true")])
    assert phases(report) == "Success Failed Skipped"


async def test_a_block_whose_condition_cannot_be_evaluated_fails_and_runs_nothing(device):
    ok = shell("true")
    report = await device.run("c", [{"block": [ok], "always": [ok], "when": ["misspelt"]}, ok])
    assert (phases(report), "misspelt" in report.failure) == ("Failed Skipped Skipped", True)


async def test_no_log_in_a_block_hides_why_its_condition_cannot_be_evaluated(device):
    read = shell("printf hunter2", register="password", noLog=True)
    block = {"block": [shell("true", noLog=True)], "when": ["node.labels[password.stdout] == 1"]}
    report = await device.run("hidden", [read, block])
    assert phases(report) == "Success Failed"
    assert "hunter2" not in repr(report)


async def test_a_copy_waits_for_a_withheld_source(device):
    metadata = {"name": "menu", "namespace": "shop", "uid": "1"}
    menu = make_item("v1/ConfigMap", {"metadata": metadata, "data": {"tea": "2"}})
    await device.store.commit(Changes(puts=(menu,)))
    damage_byte_of_open_store(device.folder, "v1/ConfigMap", "menu")
    args = {"dest": str(Path.cwd() / "tea"), "configMap": {"namespace": "shop", "name": "menu", "key": "tea"}}
    await device.give("a", [{"module": {"name": "copy", "args": args}}])
    await eventually(lambda: device.store.withheld)
    await device.store.commit(Changes(puts=(menu,)))
    assert ((await device.report("a")).failure, words("tea")) == ("", ["2"])
