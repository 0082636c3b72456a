"""A device that is properly enrolled, and sends the worst that it can, stops no other node's delivery or work."""

import json
import secrets

import zstandard

from cloudcore.kube.secret_records import make_record, read_record
from edgecore.identity.files import load_identity
from lab.bench.fixture import Fixture
from lab.bench.hostile import hostile
from lab.bench.hostile_node import ATTACKS
from lab.waiting import until
from proto.messages import Summary
from proto.transport.dialer import SessionEnded, SessionOpened
from support import pipeline_checks
from support.pipeline_checks import ended, phases_of, results_of, shell
from support.wire_tap import EdgeDialer, tapped


def test_the_other_nodes_get_every_change_under_every_attack(site):
    """The site fails if an attack causes an internal error. The figures are for `make bench` to judge."""
    *latencies, _memory = hostile(Fixture(site, site.namespace), node_count=2, attack_seconds=0.4)

    assert len(latencies) == len(ATTACKS)
    assert not [figure for figure in latencies if "it sent 0 frames" in figure.context]
    assert not [
        line for line in site.cloud.log().splitlines() if f"{site.namespace}-0 is disconnected" in line
    ][1:]


def test_a_long_store_id_blocks_no_pipeline(open_site):
    site = open_site
    till = site.add_edge("till", start=False)
    site.add_edge("safe", flags=["--allow-tasks"])
    with tapped(site) as tap:
        device = EdgeDialer(tap, load_identity(till.data_dir).credentials, "till", "till")
        device.next(SessionOpened).session.send(Summary(secrets.token_urlsafe(1_200_000), ()))
        pipeline_checks.start(site, "tidy", [shell("one", "true")], ["till", "safe"], concurrency=2)

        def safe_has_finished():
            task = pipeline_checks.tasks_of(site, "tidy").get("one", {})
            return task.get("status", {}).get("conditions") and phases_of(task).get("safe") == "Success"

        device.until(safe_has_finished, "the other node to finish")
        assert device.next(SessionEnded).reason == "bad-protocol"


def test_a_pipeline_whose_saved_state_has_a_long_store_id_goes_on(site, tmp_path):
    site.add_edge("till", start=False)
    site.add_edge("safe", flags=["--allow-tasks"])
    script = (
        f"cd {tmp_path}; touch began; for _ in $(seq 2000); do [ -e go ] && exit; sleep 0.1; done; exit 1"
    )
    tasks = [shell("wait", script)]
    uid = pipeline_checks.start(site, "tidy", tasks, ["till", "safe"], concurrency=2, failureTolerate="0.5")
    until((tmp_path / "began").exists, "the task to start")
    assert site.cloud.stop() == 0

    system = site.api.within("kubetether")
    saved = system.get("Secret", f"rollout-{uid}")
    state = json.loads(zstandard.decompress(read_record(saved)["state"]))
    state["slots"]["till"] = state["slots"]["safe"] | {"store": secrets.token_urlsafe(700_000)}
    edited = make_record("", "", {"state": zstandard.compress(json.dumps(state).encode())})
    system.patch("Secret", f"rollout-{uid}", {"data": edited["data"]})
    site.cloud.start()

    until(
        lambda: len(system.get("Secret", f"rollout-{uid}")["data"]["state"]) < 10_000, "the id to be dropped"
    )
    (tmp_path / "go").touch()
    _, found = ended(site, "tidy")
    assert phases_of(found["wait"]) == {"till": "Failed", "safe": "Success"}
    assert "store id is longer than 64" in json.dumps(results_of(found["wait"])["till"])
