"""Headless Chromium on the dashboard. A file that uses `relay` or `page` defines a `site` for its whole module."""

import shutil
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from lab.dashboard import DashboardRelay

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=FLAGS)) as one,
    ):
        yield one


@pytest.fixture(scope="module")
def relay(site):
    """`cloudcore dashboard`, for a kubeconfig that has only a certificate."""
    with DashboardRelay(site) as relay:
        yield relay


@pytest.fixture
def page(browser, relay):
    """A new tab on the fleet. A script error, or a request to any other server, fails the test."""
    errors, asked = [], set()
    with closing(browser.new_page()) as tab:
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: asked.add(urlsplit(request.url).netloc))
        tab.goto(relay.link)
        yield tab
    assert not errors and asked == {urlsplit(relay.link).netloc}


@pytest.fixture
def viewer(browser, site):
    """A tab at cloudcore's own address, not signed in."""
    with closing(browser.new_page(ignore_https_errors=True)) as tab:
        tab.goto(site.cloud.url)
        yield tab
