"""An informer of ConfigMaps on a connection of its own, and changes for it to see."""

import asyncio
import logging
from contextlib import asynccontextmanager, suppress

from cloudcore.kube.api import connect
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CONFIG_MAPS
from lab.manifests import config_map


def value_of(obj):
    return obj["data"]["value"]


@asynccontextmanager
async def running_informer(kubeconfig, namespace, parse=value_of, **options):
    """An informer of ConfigMaps, which notes its changes and states."""
    async with connect(kubeconfig) as api:
        informer = Informer(
            api,
            CONFIG_MAPS,
            parse,
            lambda old, new: informer.changes.append((old, new)),
            on_state=lambda: informer.states.append(informer.problem and informer.problem.status),
            namespace=namespace,
            **options,
        )
        informer.api, informer.changes, informer.states = api, [], []
        task = asyncio.create_task(informer.run(), name="informer")
        try:
            yield informer
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def fill(client):
    for name in ("kept", "edited", "deleted", "reborn"):
        client.create(config_map(name, {"value": name}))


def rearrange(client):
    client.patch("ConfigMap", "edited", {"data": {"value": "edited again"}})
    client.delete("ConfigMap", "deleted")
    client.delete("ConfigMap", "reborn")
    client.create(config_map("reborn", {"value": "reborn"}))
    client.create(config_map("new", {"value": "new"}))


DIFFERENCES = {("edited", "edited again"), ("deleted", None), ("reborn", "reborn"), (None, "new")}
EVENTS = [("edited", "edited again"), ("deleted", None), ("reborn", None), (None, "reborn"), (None, "new")]
