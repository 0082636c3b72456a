import pytest

from edgecore.images.link import retries
from kubetether.backoff import Backoff
from support.image_cloud import ImageCloud


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(retries, "Backoff", lambda *_: Backoff(0, 0))
    monkeypatch.setattr(retries, "_AFTER_BUDGET_SECONDS", 0)


@pytest.fixture
async def cloud(tmp_path):
    cloud = ImageCloud(tmp_path)
    yield cloud
    await cloud.link.stop_pulls()
