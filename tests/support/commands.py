"""`cloudcore wait` and `cloudcore why` in the test's own process, which spares each call a start."""

import asyncio

from cloudcore.cli.views.wait import Waiter
from cloudcore.cli.views.why import Explainer
from cloudcore.kube.resources import CONFIG_MAPS
from proto.items import Key


class BackgroundWait:
    def __init__(self, api, site, kind, name, timeout_seconds=60):
        self._shown = asyncio.Queue()
        waiter = Waiter(api, "kubetether", self._shown.put_nowait)
        self.end = asyncio.create_task(waiter.run(kind, site.namespace, name, timeout_seconds))

    async def shows(self, text):
        async with asyncio.timeout(30):
            while text not in (await self._shown.get()).message:
                pass


async def why(api, site, name, resource=CONFIG_MAPS, node="till", namespace=None):
    key = Key(resource.item_kind, site.namespace if namespace is None else namespace, name)
    return await Explainer(api, resource, key, "kubetether").explain(node)
