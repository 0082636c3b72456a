"""Manifests and waits for the tests of EdgeRollouts."""

import threading
from contextlib import suppress

from cloudcore.controllers.rollouts.requests import Request, Verb
from lab import manifests
from lab.waiting import until, until_equal
from support.cluster_checks import daemon_set
from support.ha_checks import SYSTEM_NAMESPACE
from support.sync_checks import rule

CANARY = {"selector": {"matchLabels": {"ring": "canary"}}}
SYNCED = {"synced": "yes"}
LONG_SOAK = 3600  # holds a revision at its first wave


def status_of(api, name):
    """With the `reason` and the `message` of the condition Ready."""
    rollout = api.get("EdgeRollout", name)
    ready = manifests.condition(rollout, "Ready")
    if rollout["status"]["observedGeneration"] != rollout["metadata"]["generation"]:
        return {}
    return rollout["status"] | {"reason": ready["reason"], "message": ready["message"]}


def wait_rollout(api, name, timeout_seconds=60, **expected):
    """Waits for these fields of `status_of`, and returns all of it."""
    last = {}

    def read():
        last.update(status=status_of(api, name))
        return {field: last["status"].get(field) for field in expected}

    try:
        until_equal(read, expected, f"the rollout {name}", timeout_seconds)
    except Exception as error:
        error.add_note(f"its status: {last.get('status')}")
        raise
    return last["status"]


def create_rollout(api, name, *resources, **spec):
    """Returns once it has its first revision."""
    created = api.create(manifests.edge_rollout(name, *resources, **spec))
    wait_rollout(api, name, phase="Complete", revision=1, reason="Complete")
    return created


def edit_spec(api, name, **spec):
    api.patch("EdgeRollout", name, {"spec": spec})


def set_paused(api, name, is_paused):
    annotations = {"kubetether.io/pause": "true" if is_paused else None}
    api.patch("EdgeRollout", name, {"metadata": {"annotations": annotations}})


def request(api, name, verb, revision=None):
    """Returns cloudcore's answer."""
    text = Request(Verb(verb), revision).as_annotation()
    api.patch("EdgeRollout", name, {"metadata": {"annotations": {"kubetether.io/request": text}}})
    until_equal(lambda: status_of(api, name)["request"]["text"], text, f"the answer to {text}")
    return status_of(api, name)["request"]


def set_price(api, name, price):
    return api.patch("ConfigMap", name, {"data": {"price": price}})


def price_on(edge, name):
    found = edge.api.find("ConfigMap", name)
    return found and found["data"]["price"]


def wait_prices(name, expected):
    """`expected` is by edge. None stands for no object."""
    wanted = {edge.name: price for edge, price in expected.items()}
    until_equal(
        lambda: {edge.name: price_on(edge, name) for edge in expected}, wanted, f"the prices in {name}"
    )


def add_fleet(site, *others):
    """Adds `canary` and the others. Every node gets the ConfigMaps and Secrets that have the label `SYNCED`."""
    site.add_edges("canary", *others)
    site.api.patch("Node", "canary", {"metadata": {"labels": {"ring": "canary"}}})
    selected = [rule(kind, selector={"matchLabels": SYNCED}) for kind in ("ConfigMap", "Secret")]
    site.api.create(manifests.sync_policy("all", *selected))


def add_prices(site, name, **labels):
    created = site.api.create(manifests.config_map(name, {"price": "1"}, SYNCED | labels))
    wait_prices(name, dict.fromkeys(site.edges.values(), "1"))
    return created


def stage(site, name, **spec):
    add_prices(site, name)
    spec = {"waves": [CANARY], "soakSeconds": LONG_SOAK} | spec
    return create_rollout(site.api, name, rule("ConfigMap", names=[name]), **spec)


def set_template(site, number, image):
    """Also records it, as kube-controller-manager would."""
    changes = {"spec": {"template": {"spec": {"containers": [{"name": "main", "image": image}]}}}}
    live = site.api.patch("DaemonSet", "agent", changes)
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": live["metadata"]["uid"]}
    labels = {"controller-revision-hash": f"hash-{number}"}
    metadata = {"name": f"agent-{number}", "labels": labels, "ownerReferences": [owner]}
    body = {
        "metadata": metadata,
        "revision": number,
        "data": {"spec": {"template": live["spec"]["template"]}},
    }
    site.api.create({"apiVersion": "apps/v1", "kind": "ControllerRevision"} | body)


def add_agent(site, image):
    """A DaemonSet that a rollout can stage."""
    agent = daemon_set("agent") | {"metadata": {"name": "agent"}}
    agent["spec"]["updateStrategy"] = {"type": "OnDelete"}
    created = site.api.create(agent)
    set_template(site, 1, image)
    return created


def own_secrets(site, name):
    secrets = site.api.list("Secret", SYSTEM_NAMESPACE, labels="kubetether.io/edgerollout")
    return [one for one in secrets if f"{site.namespace}/{name}" in one["metadata"]["annotations"].values()]


class Watcher:
    """Keeps every version that an app on the device is shown of a kind. The device must keep running."""

    def __init__(self, edge, kind):
        self.events = []
        self._api, self._kind = edge.api, kind
        self._is_over = False
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        listed = self._api.request("GET", self._api.path(self._kind))
        self.events += [{"type": "ADDED", "object": one} for one in listed["items"]]
        self._version = listed["metadata"]["resourceVersion"]
        self._thread.start()
        return self

    def __exit__(self, error_type, *_):
        """Waits until the watch has caught up, so that `events` is complete."""
        try:
            if error_type is None:
                until(self._has_caught_up, "the watcher to catch up")
        finally:
            self._is_over = True

    def prices(self, name):
        """In order and without repeats. None stands for a deletion."""
        prices = []
        for event in self.events:
            if event["object"]["metadata"]["name"] == name:
                price = None if event["type"] == "DELETED" else event["object"]["data"]["price"]
                prices += [price] if prices[-1:] != [price] else []
        return prices

    def _has_caught_up(self):
        def version(obj):
            return obj["metadata"]["resourceVersion"]

        latest = {event["object"]["metadata"]["name"]: event for event in self.events}
        seen = {
            name: version(event["object"]) for name, event in latest.items() if event["type"] != "DELETED"
        }
        return seen == {one["metadata"]["name"]: version(one) for one in self._api.list(self._kind)}

    def _watch(self):
        with suppress(OSError):  # `__exit__` notices a watch that has ended early
            while not self._is_over:
                query = f"watch=1&timeoutSeconds=5&resourceVersion={self._version}"
                for event in self._api.watch(f"{self._api.path(self._kind)}?{query}"):
                    self._version = event["object"]["metadata"]["resourceVersion"]
                    self.events.append(event)
