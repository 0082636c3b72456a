"""A short campaign keeps every guarantee, and the checker notices an edgecore that does not."""

import random
from contextlib import contextmanager

from lab.chaos.api_faults import POLICY, TYPOS, mistyped_policy, transient_404
from lab.chaos.campaign import CampaignOptions, run_campaign
from lab.chaos.checker import Checker
from lab.chaos.faults import full_disk
from lab.chaos.load import ConfigMapLoad
from lab.chaos.plan import FaultKind
from lab.chaos.rollout_checker import NAMESPACE, RolloutChecker
from lab.chaos.rollout_load import RolloutLoad
from lab.chaos.sabotage import sabotage
from lab.chaos.threads import ThreadGroup
from lab.manifests import pipeline, sync_policy
from lab.waiting import until, until_equal


def test_a_short_campaign_loses_nothing(tmp_path):
    result = run_campaign(tmp_path, CampaignOptions(faults=20, edges=2, large_bytes=8192))
    assert result.violations == []
    assert result.faults.total() == 20 and set(result.faults) == set(FaultKind) - {FaultKind.LONG_STALL}
    for what in (
        "edits",
        "acks checked",
        "watch histories compared with the disk",
        "commands run",
        "damaged bytes checked",
        "changes of staged objects checked",
    ):
        assert result.seen[what], what


@contextmanager
def checked_edges(site, fault, *others):
    """A sabotaged edge and intact ones, in sync and under a running checker, which must blame only the first."""
    edges = site.add_edges(fault, "intact", *others, relay=True, start=False)
    sabotage(edges[0], fault)
    for edge in edges:
        edge.start(wait=False)
    site.api.create(sync_policy("all"))
    writes = ConfigMapLoad(site.api, seed=1)
    writes.create("edited")
    writes.create("reborn")
    checker = Checker(site.api, edges, writes.deleted_uids)
    with ThreadGroup(*checker.workers()):
        until_equal(checker.out_of_sync, [], "the first sync")
        assert not checker.violations
        yield edges, writes, checker
    assert not caught(checker, "intact")


def caught(checker, words):
    return any(words in violation for violation in list(checker.violations))


def test_the_checker_catches_an_early_ack(site):
    with checked_edges(site, "early-ack") as (edges, writes, checker):
        with full_disk(edges[0]), full_disk(edges[1]):
            writes.edit("edited")
            until(lambda: caught(checker, "early-ack acked version"), "the early ack to be caught")
        until_equal(checker.out_of_sync, [], "the disks to heal")


def test_the_checker_catches_a_missing_uid_check(site):
    with checked_edges(site, "no-uid-check", "intact-online") as (edges, writes, checker):
        # The third edge stays connected, and shows when cloudcore has seen each write.
        stalled = edges[:2]
        # The first edit is the one batch that may be in flight, so the rest reaches the edge as one put.
        for edge in stalled:
            edge.link.stall()
        writes.edit("edited")
        until_equal(lambda: len(checker.out_of_sync()), 2, "the edit to be sent")
        writes.delete("reborn")
        writes.create("reborn")
        until_equal(
            checker.out_of_sync, ["the store of no-uid-check", "the store of intact"], "the new object"
        )
        for edge in stalled:
            edge.link.restore()
        missed = "no-uid-check missed a change: MODIFIED reborn"
        until(lambda: caught(checker, missed), "the missing check to be caught")
        until_equal(checker.out_of_sync, [], "the last sync")


def test_the_checker_catches_damage_that_spreads_or_passes_for_a_deletion(site):
    edges = site.add_edges("damage-spreads", "damage-deletes", "intact", relay=True, start=False)
    for edge in edges:
        if edge.name != "intact":
            sabotage(edge, edge.name)
        edge.start(wait=False)
    site.api.create(sync_policy("all"))
    writes = ConfigMapLoad(site.api, seed=1)
    writes.create("one")
    writes.create("two")
    checker = Checker(site.api, edges, writes.deleted_uids)
    for edge in edges:
        edge.wait_synced()
        until_equal(lambda edge=edge: edge.api.names("ConfigMap"), {"one", "two"}, "the first sync")
        edge.link.refuse()
        checker.observers[edge.name].damage("body", random.Random(1))
    assert list(checker.violations) == [
        "after damage to the body of one, damage-spreads answered 503 for the intact two",
        "after damage to the body of one, damage-deletes answered 404 for the damaged one",
    ]


def test_the_checker_catches_a_typo_that_deletes(site):
    sabotage(site.cloud, "typo-deletes")
    site.cloud.restart()
    edge = site.add_edge("till")
    site.api.create(sync_policy(POLICY))
    writes = ConfigMapLoad(site.api, seed=1)
    writes.create("kept")
    checker = Checker(site.api, [edge], writes.deleted_uids)
    with ThreadGroup(*checker.workers()):
        until(lambda: checker.observers["till"].counts["acks checked"], "the receipt to be read")
        assert not checker.violations
        with mistyped_policy(site.api, TYPOS[0]):
            until(lambda: any("its disk has none" in one for one in list(checker.violations)), "the loss")


def test_the_checker_catches_a_404_that_loses_a_last_status(site):
    sabotage(site.cloud, "any-404-is-gone")
    site.cloud.restart()
    edge = site.add_edge("till", start=False, flags=["--allow-tasks"])
    site.api.create(pipeline("job", [{"module": {"name": "shell", "args": "true"}}], nodeNames=["till"]))
    uid = site.api.get("Pipeline", "job")["metadata"]["uid"]
    state = until(lambda: site.api.get("Secret", f"rollout-{uid}", "kubetether"), "the Pipeline to start")
    with transient_404(site.cluster):
        edge.start()
        until(lambda: not site.api.find("Secret", state["metadata"]["name"], "kubetether"), "its state to go")
    assert "Pipeline job has not ended" in Checker(site.api, [edge], set()).unsettled()


def test_the_checker_catches_a_revision_that_leaves_its_wave(site):
    sabotage(site.cloud, "one-wave")
    site.cloud.restart()
    checker = Checker(site.api, site.add_edges("canary", "late"), set())
    staged = RolloutChecker(site.api, checker.observers, {"canary": 1, "late": 3}, checker.report_violation)
    load = RolloutLoad(site.api, staged, seed=1)
    load.create_all()
    with ThreadGroup(*staged.workers()):
        until_equal(staged.unsettled, [], "the first revision")
        assert not checker.violations
        load.edit()
        for words in (
            "of round 1, which was released only to wave 1",
            "whose deletion was not released to it",
            "wave 3 had round 1 before any node of wave 2",
        ):
            until(lambda words=words: caught(checker, words), f"a violation with `{words}`")
    assert not caught(checker, "canary")
    site.api.delete_all("ConfigMap", NAMESPACE)
