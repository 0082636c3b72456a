"""What a node is told when the API server refuses a token."""

import json
from types import SimpleNamespace

import pytest

from cloudcore.controllers.pods.tokens import PodTokens
from cloudcore.kube.errors import ApiError
from proto.items import make_item
from proto.sync.status_overlay import POD

WEB = {
    "metadata": {"namespace": "shop", "name": "web", "uid": "uid", "resourceVersion": "1"},
    "spec": {
        "serviceAccountName": "app",
        "volumes": [{"projected": {"sources": [{"serviceAccountToken": {"expirationSeconds": 600}}]}}],
    },
}


@pytest.mark.parametrize(
    ("pod_goes", "cause"),
    [(True, "no pod shop/web of that UID is on till"), (False, "the API server's words")],
)
async def test_a_pod_that_goes_during_the_call_is_named_as_the_cause(pod_goes, cause):
    ownership = SimpleNamespace(pods_loaded=True, find=lambda *_: make_item(POD, WEB))

    async def refuse(path, body):
        if pod_goes:
            ownership.find = lambda *_: None
        raise ApiError(403, "Forbidden", "the API server's words")

    api = SimpleNamespace(as_node=lambda _: SimpleNamespace(create=refuse))
    body = json.dumps(["shop", "web", "uid", "app", [], 600]).encode()
    with pytest.raises(ApiError) as refusal:
        await PodTokens(api, ownership).answer("till", body)
    assert (refusal.value.status, refusal.value.message) == (403, cause)
