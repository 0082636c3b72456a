"""Which nodes a wave waits for: offline, new and wiped ones, a closed window and a pause.

Each class runs its rollouts at the same time, because every revision first waits for the end of the edits.
"""

from datetime import UTC, datetime, timedelta

import pytest

from lab import manifests
from lab.chaos.stores import replace_store
from lab.waiting import until, until_equal
from support.deletion_checks import flush
from support.rollouts import (
    CANARY,
    LONG_SOAK,
    SYNCED,
    add_fleet,
    add_prices,
    create_rollout,
    edit_spec,
    price_on,
    request,
    set_paused,
    set_price,
    stage,
    wait_prices,
    wait_rollout,
)
from support.sync_checks import rule

pytestmark = pytest.mark.staged


def only(*nodes):
    match = {"key": "kubernetes.io/hostname", "operator": "In", "values": list(nodes)}
    return {"selector": {"matchExpressions": [match]}}


def window(from_hours, to_hours):
    start, end = (datetime.now(UTC) + timedelta(hours=hours) for hours in (from_hours, to_hours))
    return f"{start:%H:%M}-{end:%H:%M} UTC"


def prices_now(site, name, *edges):
    """Once each node has all that cloudcore had for it."""
    for edge in edges:
        flush(site, edge)
    return [price_on(edge, name) for edge in edges]


@pytest.fixture(scope="module")
def site(module_site):
    add_fleet(module_site, "east", "west")
    return module_site


@pytest.fixture(scope="module")
def edges(site):
    return [site.edges[name] for name in ("canary", "east", "west")]


class TestWhileTheCanaryIsOffline:
    @pytest.fixture(scope="class", autouse=True)
    def edited(self, site, edges):
        specs = {
            "alone": {"waves": [CANARY], "timeoutSeconds": 1},
            "later": {"waves": [only("east"), only("canary", "west")]},
            "last": {"waves": [only("east", "west")]},
            "shared": {"waves": [only("canary", "east")], "soakSeconds": LONG_SOAK},
            "nightly": {"waves": [only("east")], "window": window(-1, 1)},
        }
        for name, spec in specs.items():
            stage(site, name, **{"soakSeconds": 0} | spec)
        edges[0].stop()
        wait_rollout(site.api, "alone", offline=1)
        for name in specs:
            set_price(site.api, name, "2")
        yield
        if not edges[0].running:
            edges[0].start()

    @pytest.mark.parametrize("name", ["later", "last", "nightly"])
    def test_it_blocks_no_later_wave_and_is_neither_a_success_nor_a_failure(self, site, edges, name):
        wait_rollout(site.api, name, phase="Complete", stableRevision=2, healthy=2, failed=0, offline=1)
        assert [price_on(edge, name) for edge in edges[1:]] == ["2", "2"]

    def test_a_wave_with_no_other_node_waits_past_its_timeout_and_says_so(self, site, edges):
        """A wave that has an online node too passes meanwhile, after a soak that outlasts that timeout."""
        wait_rollout(site.api, "alone", revision=2, reason="Waiting")
        edit_spec(site.api, "shared", soakSeconds=2)
        wait_rollout(site.api, "shared", phase="Complete", revision=2)
        status = wait_rollout(site.api, "alone", phase="Progressing", wave=1, healthy=0, failed=0, offline=1)
        assert "all its nodes are offline (canary)" in status["message"]
        assert prices_now(site, "alone", *edges[1:]) == ["1", "1"]

    def test_on_its_return_it_catches_up_within_the_window_and_its_wave_passes(self, site, edges):
        wait_rollout(site.api, "nightly", phase="Complete", revision=2)
        edit_spec(site.api, "nightly", window=window(2, 3))
        edit_spec(site.api, "alone", timeoutSeconds=600)
        for name in ("nightly", "alone"):  # until cloudcore has both specs
            wait_rollout(site.api, name, offline=1)
        edges[0].start()
        for name in ("alone", "later", "last"):
            wait_rollout(site.api, name, phase="Complete", stableRevision=2, healthy=3, offline=0)
            wait_prices(name, dict.fromkeys(edges, "2"))
        assert prices_now(site, "nightly", edges[0]) == ["1"]
        edit_spec(site.api, "nightly", window=window(-1, 1))
        wait_prices("nightly", {edges[0]: "2"})


def test_a_canary_that_has_fallen_silent_passes_no_wave_and_is_not_taken_as_reverted(site, edges):
    """Its connection stays open, as after a cut link."""
    names = ("soaking", "reverting")
    for name in names:
        stage(site, name)
        set_price(site.api, name, "2")
    for name in names:
        wait_rollout(site.api, name, revision=2, updated=1)
    edges[0].pause()
    try:
        edit_spec(site.api, "soaking", soakSeconds=1)
        set_price(site.api, "reverting", "1")
        wait_rollout(site.api, "reverting", revision=1, reason="Reverting")
        wait_rollout(site.api, "soaking", wave=1, healthy=0, causes={"canary": "it does not answer"})
        assert [price_on(edge, "soaking") for edge in edges[1:]] == ["1", "1"]
    finally:
        edges[0].resume()
    wait_rollout(site.api, "reverting", reason="Complete", healthy=3)
    edit_spec(site.api, "soaking", soakSeconds=0)
    wait_prices("soaking", dict.fromkeys(edges, "2"))


class TestWhileRevisionsAreHeld:
    @pytest.fixture(scope="class", autouse=True)
    def edited(self, site, edges):
        """Two rollouts have an edit, a deletion and a creation at the canary, and one of them is then undone."""
        api = site.api
        for name in ("held", "undone"):
            for part in ("edited", "deleted"):
                add_prices(site, f"{name}-{part}", rollout=name)
            selected = rule("ConfigMap", selector={"matchLabels": {"rollout": name}})
            create_rollout(api, name, selected, waves=[CANARY], soakSeconds=LONG_SOAK)
        stage(site, "closed", soakSeconds=0, window=window(2, 3))
        for name in ("paused-early", "paused-late", "closed-late"):
            stage(site, name)
        set_paused(api, "paused-early", True)
        for name in ("closed", "paused-early", "paused-late", "closed-late"):
            set_price(api, name, "2")
        for name in ("held", "undone"):
            set_price(api, f"{name}-edited", "2")
            api.delete("ConfigMap", f"{name}-deleted")
            api.create(manifests.config_map(f"{name}-created", {"price": "2"}, SYNCED | {"rollout": name}))
        for name in ("held", "undone"):
            until_equal(lambda name=name: self.parts_on(edges[0], name), self.EDITED, f"{name} on the canary")
        assert request(api, "undone", "undo")["accepted"]

    STABLE, EDITED = {"edited": "1", "deleted": "1"}, {"edited": "2", "created": "2"}

    @staticmethod
    def parts_on(edge, name):
        found = edge.api.list("ConfigMap", labels=f"rollout={name}")
        return {one["metadata"]["name"].partition("-")[2]: one["data"]["price"] for one in found}

    def assert_gets(self, site, edge, **expected):
        """Both at its first sync, and once cloudcore has counted it."""
        for name, parts in expected.items():
            first = until(lambda name=name: self.parts_on(edge, name), f"{name} on {edge.name}")
            assert first.items() <= parts.items()
        for name, parts in expected.items():
            wait_rollout(site.api, name, nodes=len(site.edges), offline=0)
            flush(site, edge)
            assert self.parts_on(edge, name) == parts

    def test_a_closed_window_gives_the_revision_to_no_node_until_it_opens(self, site, edges):
        status = wait_rollout(site.api, "closed", phase="Progressing", revision=2, reason="Waiting")
        assert "waits for the window" in status["message"]
        assert prices_now(site, "closed", *edges) == ["1", "1", "1"]
        edit_spec(site.api, "closed", window=window(-1, 1))
        wait_prices("closed", dict.fromkeys(edges, "2"))

    def test_a_window_that_closes_holds_the_next_wave_but_not_a_rollback(self, site, edges):
        wait_rollout(site.api, "closed-late", revision=2, updated=1)
        edit_spec(site.api, "closed-late", window=window(2, 3), soakSeconds=0)
        wait_rollout(site.api, "closed-late", wave=2, reason="Waiting")
        assert prices_now(site, "closed-late", *edges) == ["2", "1", "1"]
        request(site.api, "closed-late", "undo")
        wait_prices("closed-late", dict.fromkeys(edges, "1"))

    @pytest.mark.parametrize(("name", "on_canary"), [("paused-early", "1"), ("paused-late", "2")])
    def test_the_pause_annotation_keeps_each_node_where_it_is(self, site, edges, name, on_canary):
        wait_rollout(site.api, name, revision=2, updated=int(on_canary == "2"))
        set_paused(site.api, name, True)
        edit_spec(site.api, name, soakSeconds=0)
        wait_rollout(site.api, name, phase="Paused", reason="Paused", wave=1)
        assert prices_now(site, name, *edges) == [on_canary, "1", "1"]
        set_paused(site.api, name, False)
        wait_prices(name, dict.fromkeys(edges, "2"))

    def test_a_wiped_node_gets_the_revision_of_its_wave(self, site, edges):
        canary, east, _ = edges
        for edge in (canary, east):
            edge.kill()
            replace_store(edge.data_dir, None)
            edge.start(wait=False)
        self.assert_gets(site, east, held=self.STABLE, undone=self.STABLE)
        self.assert_gets(site, canary, held=self.EDITED, undone=self.STABLE)

    def test_a_new_node_gets_the_stable_revision_until_it_joins_an_open_wave(self, site):
        new = site.add_edge("new", start=False)
        new.start(wait=False)
        self.assert_gets(site, new, held=self.STABLE, undone=self.STABLE)
        site.api.patch("Node", "new", {"metadata": {"labels": {"ring": "canary"}}})
        wait_rollout(site.api, "held", wave=1, updated=2)
        self.assert_gets(site, new, held=self.EDITED, undone=self.STABLE)
