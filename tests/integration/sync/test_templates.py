"""ConfigMaps that are filled in for each node. `north` has a currency, and `south` has none unless a test adds it."""

import json

import pytest

from cloudcore.summaries.wait_status import WaitState
from lab import manifests
from lab.bench.fixture import random_text
from lab.waiting import until, until_equal
from support.commands import BackgroundWait
from support.deletion_checks import flush
from support.sync_checks import object_sync_name, restart_cloudcore, rule, wait_event, wait_status
from support.templates import set_labels, wait_text

PRICE = "3 {{ node.labels.currency }}"
LACKS = "the template needs the label currency, which the Node lacks"


@pytest.fixture(scope="module")
def edges(module_site):
    return module_site.add_edges("north", "south", relay=True)


@pytest.fixture
def site(module_site, edges):
    for edge, currency in zip(edges, ("EUR", None), strict=True):
        set_labels(module_site, edge.name, currency=currency)
        flush(module_site, edge)  # or a new template could be filled in with the last test's value
    yield module_site
    for kind in ("EdgeRollout", "SyncPolicy", "ConfigMap"):
        module_site.api.delete_all(kind)


def send(site, body):
    created = site.api.create(body)
    name = created["metadata"]["name"]
    site.api.create(manifests.sync_policy(name, rule(created["kind"], names=[name])))
    return created


def command(site, *arguments):
    return site.cloudcore(*arguments, f"--namespace={site.namespace}", check=False)


def why(site, name, node):
    return json.loads(command(site, "why", f"cm/{name}", f"--node={node}", "-o", "json").stdout)


def edit(site, name, text):
    site.api.patch("ConfigMap", name, {"data": {"text": text}})


def test_each_node_gets_its_values_and_changes_are_deltas(site, edges):
    north, south = edges
    set_labels(site, "south", currency="CHF")
    site.api.patch("Node", "south", {"metadata": {"annotations": {"sign": '"{{ node.name }}"\\\n'}}})
    send(site, manifests.template("own", {"text": PRICE, "filler": random_text(200_000)}))
    wait_text(north, "own", "3 EUR")
    wait_text(south, "own", "3 CHF")
    before, version = south.link.bytes_total, south.api.get("ConfigMap", "own")["metadata"]["resourceVersion"]

    set_labels(site, "south", currency="GBP")
    wait_text(south, "own", "3 GBP")
    assert south.api.get("ConfigMap", "own")["metadata"]["resourceVersion"] != version
    edit(site, "own", "{{ node.name }}: {{ node.annotations.sign }}")
    wait_text(south, "own", 'south: "{{ node.name }}"\\\n')
    assert south.link.bytes_total - before < 5000


def test_a_missing_label_holds_one_node_and_is_shown_everywhere(site, edges):
    north, south = edges
    set_labels(site, "south", currency="CHF")
    created = send(site, manifests.template("held", {"text": PRICE}))
    wait_status(site, "held", nodesInSync=2)
    set_labels(site, "south", currency=None)
    waited = command(site, "wait", "syncpolicy/held")
    assert waited.returncode == 3 and f"on south: {LACKS}" in waited.stdout
    edit(site, "held", "4 {{ node.labels.currency }}")
    wait_text(north, "held", "4 EUR")

    assert f"not sent to south: {LACKS}" in wait_event(site, created, "TemplateValueMissing")
    wait_status(site, "held", nodesInSync=1, laggingNodes=["south"], reason="ObjectRefused")
    explained = why(site, "held", "south")
    assert (explained["wanted"], explained["current"]) == (True, False)
    assert explained["frozen"] == [f"it cannot be filled in for south: {LACKS}"]
    until(lambda: why(site, "held", "north")["current"], "north's receipt")
    until(lambda: f"refused: {LACKS}" in site.cloudcore("describe", "south").stdout, "the vitals")

    restart_cloudcore(site)
    edit(site, "held", "5 {{ node.labels.currency }}")
    site.api.create(manifests.pin("south", site.api.create(manifests.config_map("later", {"text": "x"}))))
    wait_text(south, "later", "x")
    assert south.api.get("ConfigMap", "held")["data"] == {"text": "3 CHF"}
    set_labels(site, "south", currency="CHF")
    assert command(site, "wait", "syncpolicy/held").returncode == 0
    assert south.api.get("ConfigMap", "held")["data"] == {"text": "5 CHF"}


def test_a_pin_is_ready_only_with_the_present_values(site, edges):
    _, south = edges
    created = site.api.create(manifests.template("pinned", {"text": PRICE}))
    site.api.create(manifests.pin("south", created))

    def wait_reason(reason):
        def read():
            return manifests.condition(
                site.api.get("ObjectSync", object_sync_name("south", created)), "Ready"
            )

        until_equal(lambda: read().get("reason"), reason, "the pin's readiness")
        return read()["message"]

    assert wait_reason("ObjectRefused") == LACKS
    assert south.api.find("ConfigMap", "pinned") is None
    set_labels(site, "south", currency="CHF")
    wait_reason("Delivered")
    south.stop()
    set_labels(site, "south", currency="GBP")
    wait_reason("NotDelivered")
    assert why(site, "pinned", "south")["current"] is False
    south.start()
    wait_reason("Delivered")
    wait_text(south, "pinned", "3 GBP")


async def test_wait_does_not_trust_a_status_from_before_a_label_changed(api, site):
    set_labels(site, "south", currency="CHF")
    send(site, manifests.template("stale", {"text": PRICE}))
    assert command(site, "wait", "syncpolicy/stale").returncode == 0
    site.cloud.stop()
    try:
        set_labels(site, "south", unused="x")
        assert command(site, "wait", "syncpolicy/stale").returncode == 0
        set_labels(site, "south", currency="GBP")
        wait = BackgroundWait(api, site, "syncpolicy", "stale")
        await wait.shows("cloudcore has not reported on the latest change yet")
        assert not wait.end.done()
    finally:
        site.cloud.start()
    assert (await wait.end).state is WaitState.DONE
    assert site.edges["south"].api.get("ConfigMap", "stale")["data"] == {"text": "3 GBP"}


def test_an_invalid_edit_reaches_no_node(site, edges):
    north, _ = edges
    created = send(site, manifests.template("typo", {"text": "{{ node.name }}"}))
    for edge in edges:  # the Event names only the nodes that cloudcore serves by then
        wait_text(edge, "typo", edge.name)
    edit(site, "typo", "{{ node.nmae }}")
    message = wait_event(site, created, "TemplateInvalid")
    assert "north, south" in message and "the key text, line 1: {{ node.nmae }} is not a valid" in message
    assert north.api.get("ConfigMap", "typo")["data"] == {"text": "north"}


def test_braces_stay_text_without_the_annotation_and_in_a_secret(site, edges):
    north, _ = edges
    send(site, manifests.config_map("plain", {"text": PRICE}))
    secret = manifests.secret("key", {"text": PRICE})
    secret["metadata"]["annotations"] = manifests.template("", {})["metadata"]["annotations"]
    created = send(site, secret)
    wait_text(north, "plain", PRICE)
    until_equal(lambda: north.api.get("Secret", "key")["data"], created["data"], "the Secret")
    assert "applies only to a ConfigMap" in wait_event(site, created, "AnnotationIgnored")


def test_a_rollout_fails_a_node_that_lacks_a_label_and_fills_in_the_stable_revision(site, edges):
    north, south = edges
    set_labels(site, "north", vat="19")
    set_labels(site, "south", currency="CHF")
    send(site, manifests.template("staged", {"text": PRICE, "filler": random_text(200_000)}))
    wait_text(north, "staged", "3 EUR")
    wait_text(south, "staged", "3 CHF")
    waves = [{"selector": {"matchLabels": {"currency": "EUR"}}}]
    site.api.create(
        manifests.edge_rollout("tills", rule("ConfigMap", names=["staged"]), waves=waves, soakSeconds=0)
    )

    def wait_phase(phase):
        until_equal(lambda: site.api.get("EdgeRollout", "tills")["status"].get("phase"), phase, "the rollout")
        return site.api.get("EdgeRollout", "tills")["status"]

    wait_phase("Complete")
    before = north.link.bytes_total
    edit(site, "staged", "{{ node.labels.vat }}%")
    assert "the template needs the label vat" in wait_phase("RolledBack")["causes"]["south"]
    set_labels(site, "south", currency="GBP")
    wait_text(north, "staged", "3 EUR")
    wait_text(south, "staged", "3 GBP")
    assert 0 < north.link.bytes_total - before < 5000
    explained = why(site, "staged", "south")
    assert explained["frozen"] == [] and "the label vat" in explained["warnings"][0]


def test_two_replicas_agree_on_a_policy_with_a_template(site, edges):
    replica = site.add_replica()
    try:
        till = site.add_edge("till-1", labels={"currency": "USD"})  # its shard is in the upper half
        replica.wait_for_log("till-1 is connected")
        set_labels(site, "south", currency="CHF")
        created = send(site, manifests.template("shared", {"text": PRICE}))
        assert command(site, "wait", "syncpolicy/shared").returncode == 0
        assert till.api.get("ConfigMap", "shared")["data"] == {"text": "3 USD"}
        set_labels(site, "till-1", currency=None)
        assert f"on till-1: {LACKS}" in command(site, "wait", "syncpolicy/shared").stdout
        assert "not sent to till-1: " in wait_event(site, created, "TemplateValueMissing")
    finally:
        site.api.delete("Node", "till-1")
        replica.stop()
