"""Tasks are written with only the rights that the chart gives cloudcore."""

from cloudcore.controllers.pipelines.task_writer import TaskWriter, _TaskEntry
from cloudcore.kube.api import connect
from cloudcore.kube.events import EventRecorder
from lab import manifests
from lab.chart_account import chart_account
from lab.waiting import until, until_equal

NOTHING = [{"name": "nothing", "module": {"name": "shell", "args": "true"}}]


def run_pipeline(site):
    """Returns its one Task, once cloudcore has forgotten the run."""
    site.add_edge("till", flags=["--allow-tasks"])
    site.api.create(manifests.pipeline("once", NOTHING, nodeNames=["till"]))
    until(lambda: manifests.ended_status(site.api.get("Pipeline", "once")), "the Pipeline to end")
    site.cloud.stop()
    (task,) = site.api.list("Task")
    return task


async def test_an_ended_task_is_repaired_and_an_uncached_one_is_written(make_site, cluster):
    with chart_account(cluster) as kubeconfig, make_site(kubeconfig=kubeconfig) as site:
        task = run_pipeline(site)
        name = task["metadata"]["name"]

        async with connect(kubeconfig) as api:
            writer = TaskWriter(api, EventRecorder(api))  # its informer is not running
            manifest = {key: task[key] for key in ("apiVersion", "kind", "spec")} | {
                "metadata": {"name": name}
            }
            entry = writer._entries[name] = _TaskEntry(manifest, ())
            await writer._write(name, entry, {"phase": "Failed"})
        assert site.api.get("Task", name)["status"]["phase"] == "Failed"

        site.cloud.start()
        until_equal(lambda: len(site.api.get("Task", name)["status"]["conditions"]), 1, "the repair")
