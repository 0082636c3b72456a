"""The dashboard's sign-in and views, in headless Chromium against a site with two devices."""

import http.client
import json
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from lab import manifests
from lab.dashboard import DashboardRelay
from lab.servers.registry import Registry
from lab.waiting import until
from support.dashboard import HOSTILE, account, sign_in

LIST_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}
BOTH = {"nodeNames": ["till-1", "till-2"], "concurrency": 2, "failureTolerate": "1"}
CUT_MARK = "The start may be missing"


@pytest.fixture(scope="module")
def site(module_site):
    module_site.add_edges("till-1", "till-2", flags=["--allow-tasks", "--max-used-percent=100"])
    return module_site


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry.push("kiosk:2")


def status_of(link, path, **headers):
    with closing(http.client.HTTPConnection(urlsplit(link).netloc, timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def shell(name, script):
    return {"name": name, "module": {"name": "shell", "args": script}}


def run_to_end(site, job):
    site.api.create(job)
    until(lambda: manifests.ended_status(site.api.get(job["kind"], job["metadata"]["name"])), "the job's end")


def test_a_nodes_page_splits_its_traffic_by_cause(page, relay):
    page.goto(relay.url("fleet/till-1"))
    card = page.locator("section", has=page.get_by_role("heading", name="Traffic by cause"))
    for cause in ("sessions", "objects: v1/Node"):
        expect(card.get_by_role("row").filter(has_text=cause)).to_contain_text(re.compile(r"\d k?B"))
    expect(card).to_contain_text("An estimate of IP bytes")


def test_a_node_that_waits_for_its_budget_needs_attention_and_its_page_says_why(site, page):
    def set_budget(text):
        site.api.patch("Node", "till-1", {"metadata": {"annotations": {"kubetether.io/budget": text}}})

    set_budget("1KB/month")
    row = page.get_by_role("row").filter(has_text="Waits for its budget")
    expect(row).to_contain_text("the budget of 1KB/month is used")
    row.get_by_role("link", name="till-1").click()
    expect(page.get_by_text(re.compile(r"\d kB of 1KB/month"))).to_be_visible()
    expect(page.get_by_text("Images pulled directly from registries are not counted")).to_be_visible()
    set_budget(HOSTILE)
    expect(page.get_by_text("Waits for its budget").locator("..")).to_contain_text("<img src=x")
    set_budget(None)
    expect(page.get_by_text("Waits for its budget")).to_have_count(0)


def test_only_a_valid_token_signs_in(site, viewer):
    policy = viewer.reload().headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    sign_in(viewer, "wrong")
    expect(viewer.get_by_role("alert")).to_contain_text("not accepted")
    sign_in(viewer, account(site, "viewer", LIST_NODES)[0])
    expect(viewer.locator(".tile")).to_have_count(2)


def test_each_view_needs_its_own_permission(site, viewer):
    lister, nobody = account(site, "lister", LIST_NODES)[0], account(site, "nobody")[0]
    jobs = ("prepulls", "prepulls/a", "pipelines", "pipelines/a", "pipelines/a/0/b")
    refused = dict.fromkeys(("fleet/till-1/objects", *jobs), lister) | {"selectors/61": nobody}
    for path, token in refused.items():
        url = f"{site.cloud.url}/dashboard/api/{path}"
        assert viewer.request.get(url, headers={"Authorization": f"Bearer {token}"}).status == 403
        assert viewer.request.get(url).status == 401


def test_a_nodes_error_names_an_object_only_to_those_who_may_read_it_in_the_lease(site, viewer):
    run_to_end(site, manifests.pipeline("payroll", [shell("fail", "false")], nodeNames=["till-1"]))
    list_leases = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["list"]}
    token, grant = account(site, "curious", LIST_NODES)
    sign_in(viewer, token)
    viewer.locator('.tile[data-key="till-1"]').click()
    expect(viewer.get_by_text("a Pipeline failed")).to_be_visible()
    assert "payroll" not in viewer.content()
    grant(LIST_NODES, list_leases)
    expect(viewer.get_by_text("Pipeline payroll failed")).to_be_visible()
    site.api.delete("Pipeline", "payroll")


def test_a_revoked_permission_hides_the_view(site, viewer):
    token, grant = account(site, "leaver", LIST_NODES)
    sign_in(viewer, token)
    expect(viewer.locator(".tile")).to_have_count(2)
    grant()
    expect(viewer.get_by_text("may not list nodes")).to_be_visible()
    expect(viewer.locator(".tile").first).to_be_hidden()


def test_the_relay_serves_only_the_dashboard_and_only_with_its_secret(site):
    with DashboardRelay(site, name="guarded") as relay:
        link = relay.link
        signed = {"Authorization": f"Bearer {link.partition('#token=')[2]}"}
        assert status_of(link, "/dashboard/api/fleet", **signed) == 200
        assert status_of(link, "/dashboard/api/fleet") == 401
        assert status_of(link, "/dashboard/api/fleet", Host="shop.example", **signed) == 421
        assert status_of(link, "/dashboard/api/../../v1/logs/a/b", **signed) == 404
        assert status_of(link, "/dashboard/absent.js") == 404
        assert relay.stop() == 0


def test_a_node_that_leaves_shows_as_offline(site, page):
    expect(page.get_by_role("link", name=re.compile("In sync"))).to_have_count(2)
    assert "token" not in page.url
    site.edges["till-2"].stop()
    try:
        page.get_by_role("button", name="1 Offline").click()
        expect(page.locator(".tile")).to_have_attribute("data-key", "till-2")
    finally:
        site.edges["till-2"].start()
        site.edges["till-2"].wait_synced()


def test_a_nodes_page_names_its_objects_but_not_their_contents(site, relay, page):
    secret = site.api.create(manifests.secret("till-key", {"key": "open-sesame"}))
    site.api.create(manifests.pin("till-1", secret))
    quiet = manifests.sync_policy("quiet")
    quiet["spec"]["receipts"] = False
    site.api.create(quiet)
    page.goto(relay.url("fleet/till-1"))
    row = page.get_by_role("row").filter(has_text="till-key")
    expect(row).to_contain_text(f"On disk{secret['metadata']['resourceVersion']}pin")
    expect(page.get_by_text("1 policy that selects this node keeps no receipts")).to_be_visible()
    expect(page.locator("figure rect").first).to_be_attached()
    assert "open-sesame" not in page.content() and secret["data"]["key"] not in page.content()
    page.set_viewport_size({"width": 360, "height": 700})
    row.scroll_into_view_if_needed()
    expect(row.get_by_text("On disk")).to_be_in_viewport(ratio=1)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360


def test_a_rollouts_pages_follow_an_edit_from_the_canary_to_its_rollback(site, relay, page):
    api, prices = site.api, {"apiVersion": "v1", "kind": "ConfigMap", "names": ["prices"]}
    stable = api.create(manifests.config_map("prices", {"tea": "2.00"}))
    for node in site.edges:
        api.create(manifests.pin(node, stable))
    page.get_by_role("link", name="Rollouts").click()
    api.create(manifests.edge_rollout("tills", prices, waves=[{"limit": 1}], soakSeconds=600))
    page.get_by_role("link", name=f"{site.namespace}/tills").click()
    expect(page.locator(".verdict")).to_have_text("Complete2 of 2 healthy")

    api.patch("ConfigMap", "prices", {"data": {"tea": "2.40"}})
    expect(
        page.get_by_label("Wave 1").get_by_label(re.compile("till-1: .* given revision 2"))
    ).to_be_visible()
    page.get_by_label("Wave 2").get_by_label("till-2: Waiting · given revision 1").click()
    row = page.get_by_role("row").filter(has_text="prices")
    expect(row).to_contain_text(f"Held backheld at revision 1 by EdgeRollout {site.namespace}/tills")
    expect(row.locator(".ok, .warn, .bad")).to_have_count(0)
    expect(page.locator(".verdict")).to_have_text("Held back1 object not at the cluster's version")

    page.go_back()
    template = {"annotations": {"kubetether.io/template": "true"}}
    api.patch("ConfigMap", "prices", {"metadata": template, "data": {"tea": "{{ node.labels.tea }}"}})
    expect(page.locator(".node-causes")).to_contain_text(re.compile("till-11Failed.*label.*tea"))
    expect(page.locator(".rollouts tbody .badge")).to_have_text(["RolledBack", "Superseded", "Complete"])

    api.delete("EdgeRollout", "tills")
    expect(page.get_by_text("There is no rollout named")).to_be_visible()
    page.goto(relay.url("fleet/till-2"))
    expect(page.locator(".verdict")).to_contain_text("Pending")  # so the vitals name the object
    expect(row).to_contain_text("Held backthe template needs the label tea")
    api.delete("ConfigMap", "prices")


def test_a_pre_pull_grid_gives_each_failures_reason(site, image, page):
    absent = image.replace("kiosk", "absent")
    run_to_end(site, manifests.prepull_job("spring", [image, absent], **BOTH))
    page.get_by_role("link", name="Pre-pull").click()
    page.get_by_role("link", name="spring").click()
    expect(page.get_by_label(f"till-1, {image}: Pulled")).to_be_visible()
    page.get_by_label(f"till-2, {absent}: Failed").click()
    expect(page.locator(".detail pre").first).to_contain_text("the image was not found")


def test_an_image_added_to_an_ended_job_does_not_show_as_pulled(site, image, relay, page):
    run_to_end(site, manifests.prepull_job("edited", [image], **BOTH))
    later = image.replace("kiosk", "later")
    site.api.patch(
        "ImagePrePullJob", "edited", {"spec": {"imagePrePullTemplate": {"images": [image, later]}}}
    )
    page.goto(relay.url("prepulls/edited"))
    expect(page.get_by_label(f"till-1, {image}: Pulled")).to_be_visible()
    expect(page.get_by_label(f"till-1, {later}: ")).to_have_attribute("title", "No result")


def test_an_ignored_edit_is_shown_as_wait_reports_it(site, relay, page):
    run_to_end(site, manifests.pipeline("rewritten", [shell("first", "true")], nodeNames=["till-1"]))
    page.goto(relay.url("pipelines/rewritten"))
    expect(page.locator(".verdict .ok")).to_be_visible()
    site.api.patch("Pipeline", "rewritten", {"spec": {"tasks": [shell("second", "true")]}})
    said = site.cloudcore("wait", "pipeline/rewritten", "-ojson", check=False)
    expect(page.get_by_text(json.loads(said.stdout)["message"])).to_be_visible()
    expect(page.locator(".verdict .badge:has(.warn)")).to_have_text("Succeed (spec was edited)")


def test_a_pipeline_grid_shows_output_as_text(site, page):
    greet = {"name": "greet", "module": {"name": "command", "args": ["echo", HOSTILE]}}
    site.api.create(
        manifests.pipeline("tidy", [greet, shell("check", "test {{ node.name }} = till-1")], **BOTH)
    )
    page.get_by_role("link", name="Pipelines").click()
    page.get_by_role("link", name="tidy").click()
    expect(page.get_by_label("till-1, check: Success")).to_be_visible()
    page.get_by_label("till-2, check: Failed").click()
    expect(page.locator(".detail")).to_contain_text("exit status 1")
    expect(page.locator(".verdict .badge:has(.warn)")).to_have_text("Succeed")  # within failureTolerate
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator(".detail pre")).to_have_text(HOSTILE)
    assert page.locator("main img, main b").count() == 0
    site.api.delete("Pipeline", "tidy")
    expect(page.get_by_text("There is no pipeline named tidy").first).to_be_visible()


@pytest.mark.parametrize("others", [0, 62], ids=["at the limit of a task", "at its share of many tasks"])
def test_cut_output_is_marked(site, relay, page, others):
    skipped = [shell(f"other-{number}", "true") | {"when": "false"} for number in range(others)]
    tasks = [shell("long", "seq 3000; printf 'é%.0s' $(seq 2500); echo x"), shell("short", "seq 3"), *skipped]
    run_to_end(site, manifests.pipeline(f"wordy-{others}", tasks, nodeNames=["till-1"]))
    page.goto(relay.url(f"pipelines/wordy-{others}"))
    page.get_by_label("till-1, long: Success").click()
    expect(page.locator(".detail pre")).to_contain_text("ééx")
    expect(page.locator(".detail")).to_contain_text(CUT_MARK)
    page.get_by_label("till-1, short: Success").click()
    expect(page.locator(".detail pre")).to_have_text("1 2 3")
    expect(page.locator(".detail")).not_to_contain_text(CUT_MARK)


def test_a_recreated_job_does_not_show_the_old_ones_failure(site, image, relay, page):
    absent = image.replace("kiosk", "absent")
    run_to_end(site, manifests.prepull_job("again", [absent], nodeNames=["till-1"]))
    page.goto(relay.url("prepulls/again"))
    page.get_by_label(f"till-1, {absent}: Failed").click()
    expect(page.locator(".detail")).to_contain_text("the image was not found")
    site.api.delete("ImagePrePullJob", "again")
    site.api.create(manifests.prepull_job("again", [image], nodeNames=["till-2"]))
    expect(page.get_by_label(f"till-2, {image}: Pulled")).to_be_visible()
    expect(page.locator(".detail")).to_have_text("Choose a cell to see its result.")
