"""The harness works, at a tiny scale. No figure is compared with its target here: that is for `make bench`."""

from lab.bench import broadcast, fanout, image_transfers, loop, pipeline, prepull, rollout
from lab.bench.command import report
from lab.bench.fixture import Fixture


def test_a_scenario_runs_on_real_servers_and_prints_its_figure(site, capsys):
    fixture = Fixture(site, site.namespace)
    spread, cpu = fanout.fanout(fixture, node_count=2, objects=2, rounds=1)

    assert len(site.api.list("ObjectSync")) == 4
    report({"fanout": [spread, cpu]})
    printed = capsys.readouterr().out
    assert "| `fanout` | Workload W: 2 changes to 2 nodes" in printed
    assert "| `fanout` | cloudcore's CPU for W" in printed


def test_the_real_fanout_scenario_goes_through_each_edgecores_local_api(site):
    fixture = Fixture(site, site.namespace)
    spread, memory = fanout.fanout_real(fixture, node_count=2, objects=2, rounds=1)

    for edge in site.edges.values():
        assert [one["data"]["round"] for one in edge.api.list("ConfigMap")] == ["1", "1"]
    assert len(site.edges) == 2 and spread.cpu_seconds["a round through kubetether"]["the edgecores"] > 0
    assert memory.value > 20


def test_the_broadcast_scenario_measures_cpu_time_below_a_clock_tick(open_site, monkeypatch):
    monkeypatch.setattr(broadcast, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(broadcast, "_IDLE_SECONDS", 0.01)
    cpu, *times = broadcast.broadcast(Fixture(open_site, open_site.namespace), node_count=2, rounds=3)

    assert cpu.cpu_seconds["a bare round"]["the sender"] > 0
    assert [figure.value > 0 for figure in times] == [True, True]


def test_the_prepull_scenario_runs_on_every_node(site):
    seconds, writes = prepull.prepull(Fixture(site, site.namespace), node_count=3)

    assert site.api.get("ImagePrePullJob", site.namespace)["status"]["done"] == "3/3"
    assert seconds.value > 0 and writes.value >= 1


def test_the_rollout_scenario_takes_an_edit_through_four_waves(open_site):
    fixture = Fixture(open_site, open_site.namespace)
    ratio, status_writes, secret_writes, _ = rollout.rollout(fixture, node_count=11, rounds=1)

    (status,) = [one["status"] for one in open_site.api.list("EdgeRollout")]
    assert [len(wave["nodes"]["Healthy"]) for wave in status["waves"]] == [1, 1, 4, 5]
    assert ratio.value > 0 and status_writes.value >= 4 and secret_writes.value >= 4


def test_the_pipeline_scenario_runs_on_every_node(site):
    (seconds,) = pipeline.pipeline(Fixture(site, "trivial"), node_count=3)
    assert [task["status"]["phase"] for task in site.api.list("Task")] == ["Success"] * 10
    assert seconds.value > 0


def test_the_loop_scenario_counts_the_cpu_of_both_sizes(site):
    (growth,) = loop.loop(Fixture(site, site.namespace), most=20)

    assert growth.value > 0 and growth.context.startswith("2 items: ")


def test_the_image_fleet_scenario_sees_the_download_and_the_recipe(open_site):
    fixture = Fixture(open_site, open_site.namespace)
    downloaded, recipes = image_transfers.fleet(fixture, node_count=1, layer_bytes=200_000)

    assert downloaded.value > 1
    assert recipes.value == 1
