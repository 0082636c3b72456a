"""The dashboard, in headless Chromium against a site."""

import http.client
import json
import re
import shutil
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from cloudcore.sight.vitals import Vitals
from cloudcore.web.dashboard.history import MINUTES, History
from cloudcore.web.dashboard.picture import Picture
from lab import manifests
from lab.dashboard import DashboardRelay
from lab.registry import Registry
from lab.waiting import until

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HOSTILE = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"
LIST_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}


@pytest.fixture
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=FLAGS)) as one,
    ):
        yield one


def account(site, name, *rules):
    """The token of a ServiceAccount with these rights, and a function that sets others."""
    site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
    user = f"system:serviceaccount:{site.namespace}:{name}"
    site.cluster.grant(user, rules)
    token = site.cluster.kubectl("create", "token", name, "-n", site.namespace).strip()
    return token, lambda *others: site.cluster.grant(user, others)


def status_of(link, path, **headers):
    with closing(http.client.HTTPConnection(urlsplit(link).netloc, timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def test_the_dashboard_shows_a_live_fleet_to_those_who_may_see_it(site, browser, tmp_path):
    api, flags = site.api, ["--allow-tasks", "--max-used-percent=100"]
    viewer = browser.new_page(ignore_https_errors=True)
    token, grant = account(site, "viewer", LIST_NODES)

    # Signing in at cloudcore's own address.
    policy = viewer.goto(site.cloud.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    viewer.get_by_label("Kubernetes token").fill("wrong")
    viewer.keyboard.press("Enter")
    expect(viewer.get_by_role("alert")).to_contain_text("not accepted")
    viewer.get_by_label("Kubernetes token").fill(token)
    viewer.keyboard.press("Enter")
    expect(viewer.get_by_text("No edge node has joined yet")).to_be_visible()

    # Nodes appear without a reload, and each view takes its own right.
    site.add_edges("till-1", "till-2", flags=flags)
    api.patch("Node", "till-1", {"metadata": {"labels": {"region": "north"}}})
    expect(viewer.locator(".tile")).to_have_count(2)
    for path in (
        "fleet/till-1/objects",
        "prepulls",
        "prepulls/a",
        "pipelines",
        "pipelines/a",
        "pipelines/a/0/b",
    ):
        url = f"{site.cloud.url}/dashboard/api/{path}"
        assert viewer.request.get(url, headers={"Authorization": f"Bearer {token}"}).status == 403
        assert viewer.request.get(url).status == 401
    grant()  # checked at the end, since a yes is remembered for a while

    secret = api.create(manifests.secret("till-key", {"key": "open-sesame"}))
    api.create(manifests.pin("till-1", secret))
    quiet = manifests.sync_policy("quiet")
    quiet["spec"]["receipts"] = False
    api.create(quiet)
    tasks = [
        {"name": "greet", "module": {"name": "command", "args": ["echo", HOSTILE]}},
        {"name": "check", "module": {"name": "shell", "args": "test {{ node.name }} = till-1"}},
    ]
    both = {"nodeNames": ["till-1", "till-2"], "concurrency": 2, "failureTolerate": "1"}
    api.create(manifests.pipeline("tidy", tasks, **both))

    with Registry(tmp_path / "registry") as registry, DashboardRelay(site) as relay:
        image = registry.push("kiosk:2")
        absent = image.replace("kiosk", "absent")
        api.create(manifests.prepull_job("spring", [image, absent], **both))

        # The relay, for a kubeconfig that has only a certificate.
        link = relay.link
        signed = {"Authorization": f"Bearer {link.partition('#token=')[2]}"}
        assert status_of(link, "/dashboard/api/fleet", **signed) == 200
        assert status_of(link, "/dashboard/api/fleet") == 401
        assert status_of(link, "/dashboard/api/fleet", Host="shop.example", **signed) == 421
        assert status_of(link, "/dashboard/api/../../v1/logs/a/b", **signed) == 404
        page, errors, asked = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(urlsplit(request.url).netloc))
        page.goto(link)
        tiles = page.locator(".tile")
        expect(page.get_by_role("link", name=re.compile("In step"))).to_have_count(2)
        assert "token" not in page.url

        # Search and filters.
        page.keyboard.press("/")
        page.keyboard.type("l-2")
        expect(tiles).to_have_attribute("data-key", "till-2")
        page.get_by_label("Label").fill("region=north")
        expect(page.get_by_text("No node matches")).to_be_visible()
        page.get_by_label("Search").fill("")
        expect(tiles).to_have_attribute("data-key", "till-1")
        page.get_by_label("Label").fill("")
        page.get_by_label("Group by").select_option("region")
        expect(page.locator(".map h3")).to_have_text(["region=north1 node", "without region1 node"])

        # By keyboard to a node's page.
        page.get_by_label("Group by").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowDown")
        expect(tiles.last).to_be_focused()
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("till-1")
        row = page.get_by_role("row").filter(has_text="till-key")
        expect(row).to_contain_text(f"On disk{secret['metadata']['resourceVersion']}pin")
        expect(page.get_by_text("1 policy that selects this node keeps no receipts")).to_be_visible()
        expect(page.locator("figure rect").first).to_be_attached()
        assert "open-sesame" not in page.content() and secret["data"]["key"] not in page.content()
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360

        # Both grids.
        until(lambda: manifests.ended_status(api.get("ImagePrePullJob", "spring")), "the pulls")
        page.get_by_role("link", name="Pre-pull").click()
        page.get_by_role("link", name="spring").click()
        expect(page.get_by_label(f"till-1, {image}: Pulled")).to_be_visible()
        page.get_by_label(f"till-2, {absent}: Failed").click()
        expect(page.locator(".detail pre").first).to_contain_text("the image was not found")
        page.get_by_role("link", name="Pipelines").click()
        page.get_by_role("link", name="tidy").click()
        expect(page.get_by_label("till-1, check: Success")).to_be_visible()
        page.get_by_label("till-2, check: Failed").click()
        expect(page.locator(".detail")).to_contain_text("exit status 1")
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("Enter")
        expect(page.locator(".detail pre")).to_have_text(HOSTILE)
        assert page.locator("main img, main b").count() == 0
        api.delete("Pipeline", "tidy")
        expect(page.get_by_text("There is no pipeline named tidy").first).to_be_visible()

        # A node that leaves, a right that was taken away, and a cloudcore that dies.
        site.edges["till-2"].stop()
        page.get_by_role("link", name="Fleet").click()
        page.get_by_role("button", name="1 Offline").click()
        expect(tiles).to_have_attribute("data-key", "till-2")
        expect(viewer.get_by_text("may not list nodes")).to_be_visible()
        expect(viewer.locator(".tile").first).to_be_hidden()
        site.cloud.kill()
        expect(page.get_by_role("alert")).to_contain_text("Disconnected")
        expect(tiles).to_be_visible()
        site.cloud.start(wait=False)
        expect(page.get_by_role("status")).to_have_text("Live")
        assert not errors and set(asked) == {urlsplit(link).netloc}
        assert relay.stop() == 0


def test_only_changes_are_sent():
    old = Picture({"a": 1}, {"kept": 1, "changed": 1, "removed": 1})
    new = Picture({"a": 1}, {"kept": 1, "changed": 2})
    assert new.changes_from(old) == {"rows": {"changed": 2}, "gone": ["removed"]}
    assert new.changes_from(Picture(*new)) == {}
    assert Picture({}).changes_from(None) == {"head": {}}


def test_history_shares_bytes_among_minutes_and_leaves_gaps():
    history = History()

    def note(at, total, lag=0.0, day="2026-01-31"):
        history.note("till", Vitals(1, at, connected=True, day=day, bytes_this_month=total, lag_seconds=lag))

    note(6030, 1000, lag=2)
    note(6090, 1600, lag=0.5)
    note(6030, 1000)  # from a list that the watch overtook
    note(6300, 50, day="2026-02-01")
    note(6310, 80, day="2026-02-01")
    plot = json.loads(json.dumps(history.plot("till", 6360), allow_nan=False))
    assert plot["bytes"] == [300, 300, None, None, None, 80, None]
    assert plot["lag"] == [2, 0.5, None, None, None, 0, None]
    assert history.plot("till", 6300 + MINUTES * 60)["bytes"] == []
    history.keep_only(())
    assert history.plot("till", 6360)["lag"] == []
