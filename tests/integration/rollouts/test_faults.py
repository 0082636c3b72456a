"""No restart, failover, lagging cache or restore lets a version past its wave.

Each test stages a price list of its own, which only the canary may get. Apps on the other nodes watch throughout.
"""

from contextlib import ExitStack, contextmanager

import pytest

from lab import manifests
from lab.servers.registry import Registry
from lab.waiting import until
from support.api_relay import ApiRelay
from support.deletion_checks import flush
from support.ha_checks import FAR, NEAR, SYSTEM_NAMESPACE, kill_leader, wait_sessions
from support.job_checks import run_job
from support.rollouts import (
    CANARY,
    LONG_SOAK,
    SYNCED,
    Watcher,
    add_fleet,
    add_prices,
    create_rollout,
    edit_spec,
    own_secrets,
    price_on,
    request,
    set_paused,
    set_price,
    stage,
    status_of,
    wait_prices,
    wait_rollout,
)
from support.sync_checks import restart_cloudcore, rule

pytestmark = pytest.mark.staged

ROLLOUTS = r"^GET \S*/edgerollouts\?"  # lists and watches
CONFIG_MAP_WATCH = r"/configmaps\?.*watch"
OWN_SECRETS = r"^GET \S*/secrets\?\S*edgerollout"


@pytest.fixture(scope="module")
def relay(cluster):
    with ApiRelay(cluster) as relay:
        yield relay


@pytest.fixture(scope="module")
def site(relay, module_site):
    """Its first cloudcore reaches the API server through the relay."""
    module_site.cloud.command.append(f"--kubeconfig={relay.kubeconfig(module_site.folder)}")
    module_site.cloud.restart()
    add_fleet(module_site, NEAR, FAR)
    return module_site


@contextmanager
def only_on_the_canary(site, *names):
    """The other nodes must be shown no other price than the first, and no deletion."""
    others = [site.edges[NEAR], site.edges[FAR]]
    with ExitStack() as stack:
        watchers = [stack.enter_context(Watcher(edge, "ConfigMap")) for edge in others]
        yield
        for edge in others:
            flush(site, edge)
    for name in names:
        assert [watcher.prices(name) for watcher in watchers] == [["1"], ["1"]], name


def wait_at_canary(site, name, price, revision=2):
    """The canary can have the price before the status has its revision."""
    wait_prices(name, {site.edges["canary"]: price})
    expected = {"phase": "Progressing", "stableRevision": 1, "wave": 1, "updated": 1}
    return wait_rollout(site.api, name, revision=revision, **expected)


def assert_completes(site, name, price):
    edit_spec(site.api, name, soakSeconds=0)
    wait_prices(name, dict.fromkeys(site.edges.values(), price))


def test_an_edit_and_a_deletion_made_while_cloudcore_is_down_go_only_to_the_canary(site):
    for name in ("tea", "jam"):
        stage(site, name)
    with only_on_the_canary(site, "tea", "jam"):
        site.cloud.kill()
        set_price(site.api, "tea", "2")
        site.api.delete("ConfigMap", "jam")
        site.cloud.start()
        wait_at_canary(site, "tea", "2")
        wait_at_canary(site, "jam", None)
    assert_completes(site, "tea", "2")
    assert_completes(site, "jam", None)


def test_nothing_is_sent_until_the_rollouts_and_their_states_are_listed_and_readyz_says_why(site, relay):
    """A CRD that exists and is not served is no evidence that there are no rollouts."""

    def wait_not_ready(words):
        site.cloud.wait_not_ready(words)
        assert site.cloud.metric("kubetether_sessions") == 0

    stage(site, "oil")
    with only_on_the_canary(site, "oil"):
        site.cloud.stop()
        set_price(site.api, "oil", "2")
        relay.requests.clear()
        with relay.delaying(ROLLOUTS), relay.forbidding(OWN_SECRETS):
            site.cloud.start(wait=False)
            until(lambda: relay.has_seen(CONFIG_MAP_WATCH), "the edit to be listed")
            wait_not_ready("secrets is forbidden")
            site.cloud.kill()
        with site.cluster.not_serving("edgerollouts.kubetether.io"):
            site.cloud.start(wait=False)
            wait_not_ready("does not serve edgerollouts")
        wait_at_canary(site, "oil", "2")


@pytest.mark.parametrize("fault", ["forbidden", "absent"])
def test_rollouts_that_cannot_be_read_hold_their_objects_and_nothing_else(site, relay, fault, tmp_path):
    """An account from before rollouts is forbidden to read them, and a cluster from before them has no CRD."""
    stage(site, fault)
    with only_on_the_canary(site, fault), Registry(tmp_path / "registry") as registry:
        site.cloud.stop()
        set_price(site.api, fault, "2")
        with relay.forbidding("/edgerollouts") if fault == "forbidden" else relay.hiding("edgerollouts"):
            site.cloud.start()
            add_prices(site, f"beside-{fault}")
            assert run_job(site, fault, [registry.push("till:1")], NEAR)["phase"] == "Completed"
            assert price_on(site.edges["canary"], fault) == "1"
        wait_at_canary(site, fault, "2")


def test_a_leader_whose_watch_lags_does_not_release_an_edit_by_an_old_spec(site, relay):
    """Both rollouts would have let the edit through. The third is unchanged, and shows when it would have."""
    for name in ("slowed", "paused", "unchanged"):
        stage(site, name, soakSeconds=0)
    with only_on_the_canary(site, "slowed", "paused"):
        with relay.delaying(ROLLOUTS):
            edit_spec(site.api, "slowed", soakSeconds=LONG_SOAK)
            set_paused(site.api, "paused", True)
            for name in ("slowed", "paused", "unchanged"):
                set_price(site.api, name, "2")
            wait_prices("unchanged", dict.fromkeys(site.edges.values(), "2"))
        wait_at_canary(site, "slowed", "2")
        wait_rollout(site.api, "paused", phase="Paused", revision=2, updated=0)


def test_the_first_revision_waits_for_objects_that_the_leaders_watch_has_not_shown(site, relay):
    rules = {
        "named": rule("ConfigMap", names=["named"]),
        "labelled": rule("ConfigMap", selector={"matchLabels": {"app": "labelled"}}),
    }
    add_prices(site, "listed")  # a list that came later would show the objects
    with relay.delaying(CONFIG_MAP_WATCH):
        for name, selected in rules.items():
            site.api.create(manifests.config_map(name, {"price": "1"}, SYNCED | {"app": name}))
            site.api.create(manifests.edge_rollout(name, selected, waves=[CANARY], soakSeconds=LONG_SOAK))
            wait_rollout(site.api, name, message=f"cloudcore has not loaded the ConfigMap {name} yet")
    for name in rules:
        wait_prices(name, dict.fromkeys(site.edges.values(), "1"))
        wait_rollout(site.api, name, reason="Complete", revision=1)


def test_a_pin_that_is_seen_before_its_recreated_object_makes_its_node_a_member(site, relay):
    api = site.api
    api.create(manifests.config_map("repinned", {"price": "1"}))
    create_rollout(api, "repinned", rule("ConfigMap", names=["repinned"]), soakSeconds=0)
    with relay.delaying(CONFIG_MAP_WATCH):
        api.delete("ConfigMap", "repinned")
        again = api.create(manifests.config_map("repinned", {"price": "2"}))
        pin = api.create(manifests.pin("canary", again))["metadata"]["name"]
        until(
            lambda: manifests.condition(api.get("ObjectSync", pin), "Ready")["reason"] == "ObjectMissing",
            "cloudcore to see the pin",
        )
        edit_spec(api, "repinned", timeoutSeconds=599)  # its answer follows a count of the members
        wait_rollout(api, "repinned", nodes=0)
    wait_rollout(api, "repinned", phase="Complete", revision=2, healthy=1)
    assert price_on(site.edges["canary"], "repinned") == "2"


def restore(api, *backup):
    for one in backup:
        api.delete(one["kind"], one["metadata"]["name"], one["metadata"]["namespace"])
    for one in backup:
        api.create(one | {"metadata": one["metadata"] | {"uid": None, "resourceVersion": None}})


def test_a_rollout_that_is_restored_with_a_new_uid_goes_on(site):
    """It is restored with its Secrets or finds them still there, in a pause or while cloudcore is stopped."""
    api, names = site.api, ("restored", "recreated")

    def restore_both():
        secrets = [one | {"apiVersion": "v1", "kind": "Secret"} for one in own_secrets(site, "restored")]
        restore(api, *(api.get("EdgeRollout", name) for name in names), *secrets)

    def wait_both(**expected):
        for name in names:
            wait_rollout(api, name, revision=2, stableRevision=1, **expected)

    for name in names:
        stage(site, name)
        set_price(api, name, "2")
    wait_both(updated=1)
    with only_on_the_canary(site, *names):
        site.cloudcore("pause")
        restore_both()
        until(
            lambda: all("delivery is paused" in status_of(api, name)["message"] for name in names),
            "the rollouts to say why they wait",
        )
        site.cloudcore("resume")
        wait_both(reason="Progressing", updated=1)

        site.cloud.stop()
        restore_both()
        site.cloud.start()
        wait_both(reason="Progressing", updated=1)

    restore(api, api.get("EdgeRollout", "recreated"))  # a running cloudcore sees a deletion
    wait_prices("recreated", dict.fromkeys(site.edges.values(), "2"))
    assert_completes(site, "restored", "2")


def test_with_watch_namespace_a_rollout_inside_runs_and_one_outside_keeps_its_state(site, namespace):
    outside = site.api.within(namespace)

    def prices_outside():
        return [edge.api.get("ConfigMap", "far", namespace)["data"]["price"] for edge in site.edges.values()]

    stage(site, "inside")
    outside.create(manifests.config_map("far", {"price": "1"}))
    outside.create(manifests.sync_policy("all"))
    outside.create(manifests.edge_rollout("far", rule("ConfigMap"), waves=[CANARY], soakSeconds=LONG_SOAK))
    wait_rollout(outside, "far", phase="Complete", healthy=3)
    with only_on_the_canary(site, "inside"):
        restart_cloudcore(site, f"--watch-namespace={site.namespace}")
        set_price(outside, "far", "2")
        set_price(site.api, "inside", "2")
        wait_rollout(outside, "far", reason="NamespaceNotWatched")
        wait_at_canary(site, "inside", "2")
        assert prices_outside() == ["1", "1", "1"]
        restart_cloudcore(site)
        wait_rollout(outside, "far", revision=2, stableRevision=1, updated=1)
        for edge in site.edges.values():
            flush(site, edge)
        assert prices_outside() == ["2", "1", "1"]


def test_a_typo_that_arrives_while_the_rollout_is_being_read_releases_nothing(site, relay):
    stage(site, "malt")
    with only_on_the_canary(site, "malt"):
        set_price(site.api, "malt", "2")
        wait_at_canary(site, "malt", "2")
        relay.requests.clear()
        with relay.delaying(own_read := "^GET .*/edgerollouts/malt"):
            edit_spec(site.api, "malt", resources=[rule("ConfigMap", names=["malt", "hops"])])
            until(lambda: relay.has_seen(own_read), "the read to begin")
            flush(site, site.edges[NEAR])  # time for the API server to answer
            edit_spec(site.api, "malt", resources=[rule("ConfigMap", names=["mallt", "hops"])])
            flush(site, site.edges[NEAR])  # and for the watch to bring the typo
        wait_rollout(site.api, "malt", revision=2, reason="NothingSelected")
    site.api.delete("EdgeRollout", "malt")


class TestTwoReplicas:
    """The replica behind the relay follows the other, and serves one of the watched nodes."""

    @pytest.fixture(scope="class", autouse=True)
    def leader(self, site):
        assert site.cloud.stop() == 0
        leader = site.add_replica()
        site.cloud.start()
        until(
            lambda: f"{FAR} is connected" in site.cloud.log().rpartition("serving HTTPS")[2], f"{FAR} to move"
        )
        return leader

    @pytest.mark.parametrize(
        ("name", "watch", "reason"), [("no-spec", ROLLOUTS, "Complete"), ("no-state", OWN_SECRETS, "Loading")]
    )
    def test_a_follower_that_has_seen_only_half_of_a_new_rollout_holds_its_objects(
        self, site, relay, name, watch, reason
    ):
        """The rollout is Complete once the follower has seen its state."""
        add_prices(site, name)
        with only_on_the_canary(site, name):
            with relay.delaying(watch):
                staged = rule("ConfigMap", names=[name])
                site.api.create(manifests.edge_rollout(name, staged, waves=[CANARY], soakSeconds=LONG_SOAK))
                wait_rollout(site.api, name, revision=1, reason=reason)
                set_price(site.api, name, "2")
                add_prices(site, f"after-{name}")
            wait_at_canary(site, name, "2")

    def test_a_new_rollout_is_not_ready_while_a_follower_knows_nothing_of_it(self, site, relay):
        add_prices(site, "unknown")
        with relay.delaying(f"{ROLLOUTS}|{OWN_SECRETS}"):
            site.api.create(manifests.edge_rollout("unknown", rule("ConfigMap", names=["unknown"])))
            status = wait_rollout(site.api, "unknown", revision=1, nodes=3)
            assert status["reason"] == "Loading" and "has not loaded this rollout" in status["message"]
        wait_rollout(site.api, "unknown", reason="Complete")

    def test_a_rollout_is_not_ready_while_a_follower_lacks_its_new_entry(self, site, relay):
        stage(site, "narrow")
        add_prices(site, "added")
        with relay.delaying(f"{ROLLOUTS}|{OWN_SECRETS}"):
            edit_spec(site.api, "narrow", resources=[rule("ConfigMap", names=["narrow", "added"])])
            until(lambda: len(status_of(site.api, "narrow")["objects"]) == 2, "the leader to stage both")
            status = status_of(site.api, "narrow")
            assert status["reason"] == "Loading" and "has not loaded this rollout" in status["message"]
        wait_rollout(site.api, "narrow", reason="Complete", revision=1)

    def test_a_follower_whose_watches_lag_takes_over_without_releasing_or_forgetting(
        self, site, relay, leader
    ):
        """It has seen neither the second revisions nor the pause, and the next edit is made as the leader dies."""
        stage(site, "salt")
        stage(site, "rice", soakSeconds=0)
        with only_on_the_canary(site, "salt", "rice"):
            with relay.delaying(f"({ROLLOUTS}|{OWN_SECRETS}).*watch"):
                set_paused(site.api, "rice", True)
                for name in ("salt", "rice"):
                    set_price(site.api, name, "2")
                for name in ("salt", "rice"):
                    wait_rollout(site.api, name, revision=2)
                kill_leader(site, leader)
                set_price(site.api, "salt", "3")
                wait_sessions([site.cloud], [3])
            status = wait_at_canary(site, "salt", "3", revision=3)
            assert [one["outcome"] for one in status["history"]] == ["Complete", "Superseded", "Progressing"]
            wait_rollout(site.api, "rice", phase="Paused", revision=2, updated=0)
        assert_completes(site, "salt", "3")


def test_a_new_leader_whose_cache_shows_an_earlier_request_does_not_repeat_the_last(site, relay):
    """Only the leader's Lease is freed, since a replica lists the rollouts again before it takes shards."""
    stage(site, "lard")
    request(site.api, "lard", "resume")
    set_price(site.api, "lard", "2")
    assert site.cloud.stop() == 0
    leader = site.add_replica()
    site.cloud.start()
    wait_rollout(site.api, "lard", revision=2)
    with relay.delaying(f"{ROLLOUTS}.*watch"):
        answer = request(site.api, "lard", "undo")
        leader.kill()
        relay.requests.clear()
        site.api.within(SYSTEM_NAMESPACE).patch("Lease", "cloudcore", {"spec": {"holderIdentity": ""}})
        until(lambda: relay.has_seen("^GET .*/edgerollouts/lard"), "the new leader to load the state")
    edit_spec(site.api, "lard", soakSeconds=0)
    assert wait_rollout(site.api, "lard", phase="RolledBack")["request"] == answer
