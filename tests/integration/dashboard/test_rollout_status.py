"""The pages of rollouts, for statuses that no small fleet can reach. No replica leads, so the test writes them."""

import re

import pytest
from playwright.sync_api import expect

from cloudcore.controllers.rollouts.status import NodeState
from cloudcore.kube.conditions import Readiness, StandardCondition, set_readiness
from lab import manifests
from support.dashboard import HOSTILE, account, sign_in

LIST_ROLLOUTS = {"apiGroups": ["kubetether.io"], "resources": ["edgerollouts"], "verbs": ["list"]}
PRICES = {"apiVersion": "v1", "kind": "ConfigMap", "names": ["prices"]}
NODES = [f"till-{number}" for number in range(5000)]
PROGRESSING = Readiness(StandardCondition.RECONCILING, "Progressing", "revision 4 is in wave 1")


@pytest.fixture(scope="module")
def site(module_site):
    site = module_site
    site.cloud.stop()
    held = {"spec": {"holderIdentity": "the-test", "leaseDurationSeconds": 3600}}
    site.api.patch("Lease", "cloudcore", held, "kubetether")
    site.cloud.start()
    yield site
    site.api.delete("Lease", "cloudcore", "kubetether")


def write_status(api, name, *waves, readiness=PROGRESSING, **fields):
    rollout = api.find("EdgeRollout", name) or api.create(manifests.edge_rollout(name, PRICES))
    status = {
        "observedGeneration": 1,
        "phase": "Progressing",
        "revision": 4,
        "stableRevision": 3,
        "wave": 1,
        "nodes": sum(len(names) for wave in waves for names in wave.values()),
        "waves": [{"nodes": wave} for wave in waves],
        "conditions": set_readiness([], readiness, 1),
    }
    api.request("PUT", f"{api.path('EdgeRollout', name)}/status", rollout | {"status": status | fields})


def test_each_state_has_a_sign_of_its_own_and_a_cause_stays_text(site, relay, page):
    states = {state.value: [state.lower()] for state in NodeState}
    history = [
        {"revision": 4, "createdAt": "2027-01-02T03:04:05Z", "outcome": "RolledBack", "message": HOSTILE}
    ]
    readiness = PROGRESSING._replace(message=HOSTILE)
    write_status(site.api, "all", states, readiness=readiness, causes={"failed": HOSTILE}, history=history)
    page.goto(relay.url(f"rollouts/{site.namespace}/all"))
    expect(page.get_by_text(HOSTILE, exact=True)).to_have_count(3)
    assert page.locator("main img, main b").count() == 0
    signs = page.locator(".tile").evaluate_all(
        "(all) => all.map((a) => getComputedStyle(a, '::before').content)"
    )
    assert len(set(signs)) == len(NodeState)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    cause = page.locator(".node-causes").get_by_text(HOSTILE)
    cause.scroll_into_view_if_needed()
    expect(cause).to_be_in_viewport(ratio=1)


def test_five_thousand_nodes_can_be_searched_and_what_is_left_out_is_named(site, relay, page):
    causes = dict.fromkeys(NODES[50:150], "its pod is not Ready")
    waves = {"Failed": NODES[:150], "Healthy": NODES[150:1250]}, {"Waiting": NODES[1250:]}
    write_status(site.api, "large", *waves, causes=causes, nodes=5002, truncated=True)
    page.goto(relay.url(f"rollouts/{site.namespace}/large"))
    expect(page.locator(".tile")).to_have_count(5000)
    expect(page.locator(".wave").last).to_contain_text("3,750 nodes, not opened3,750 Waiting")
    expect(page.get_by_text("2 more nodes not listed")).to_be_visible()
    expect(page.locator(".node-causes")).to_contain_text(re.compile("till-50.*is not Ready.*1 to 20 of 150"))
    page.get_by_label("Search").fill("till-4999")
    expect(page.locator(".tile")).to_have_attribute(
        "aria-label", "till-4999: Waiting"
    )  # its revision is not known
    page.get_by_label("Search").fill("till-7")
    expect(page.locator(".node-causes")).to_contain_text("The status has no room")


def test_complete_is_green_only_while_nothing_is_left_to_send(site, relay, page):
    ready = Readiness(StandardCondition.READY, "Complete", "every node has revision 4")
    write_status(site.api, "done", {"Healthy": ["till"]}, phase="Complete", readiness=ready)
    page.goto(relay.url(f"rollouts/{site.namespace}/done"))
    expect(page.locator(".verdict .ok")).to_be_visible()
    site.api.patch("EdgeRollout", "done", {"spec": {"soakSeconds": 1}})
    expect(page.locator(".verdict .badge:has(.warn)")).to_have_text("Complete")
    expect(page.get_by_text("has not reported on the latest change")).to_be_visible()


def test_a_viewer_sees_only_the_rollouts_of_the_namespaces_that_it_may_list(site, viewer):
    other = site.api.within(f"{site.namespace}-other")
    site.api.create(manifests.namespace(other.namespace))
    write_status(site.api, "ours", {"Healthy": ["till"]})
    write_status(other, "theirs", {"Healthy": ["till"]})
    token, grant = account(site, "shopkeeper")
    site.cluster.kubectl(
        "-n", site.namespace, "create", "role", "lister", "--verb=list", "--resource=edgerollouts"
    )
    binding = ("rolebinding", "lister", "--role=lister", f"--serviceaccount={site.namespace}:shopkeeper")
    site.cluster.kubectl("-n", site.namespace, "create", *binding)

    sign_in(viewer, token)
    viewer.get_by_role("link", name="Rollouts").click()
    expect(viewer.get_by_text("may not list edgerollouts")).to_be_visible()
    viewer.get_by_label("Namespace").fill(site.namespace)
    viewer.keyboard.press("Enter")
    expect(viewer.get_by_role("link", name=f"{site.namespace}/ours")).to_be_visible()
    assert "theirs" not in viewer.content()
    viewer.get_by_role("link", name=f"{site.namespace}/ours").click()
    expect(viewer.locator(".tile")).to_have_count(1)
    for path in (other.namespace, f"{other.namespace}/theirs"):
        url = f"{site.cloud.url}/dashboard/api/rollouts/{path}"
        assert viewer.request.get(url, headers={"Authorization": f"Bearer {token}"}).status == 403
        assert viewer.request.get(url).status == 401

    grant(LIST_ROLLOUTS)
    viewer.get_by_role("link", name="Rollouts").click()
    expect(viewer.get_by_role("link", name=f"{other.namespace}/theirs")).to_be_visible()
