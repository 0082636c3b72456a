"""A store and its local API in the test's own process, with a client."""

import asyncio
import functools
import json
import os
import ssl
from contextlib import asynccontextmanager

import aiohttp
import yaml

from edgecore.localapi.certificate import make_certificate
from edgecore.localapi.server import serve_local_api
from edgecore.store import open_store
from lab.programs import program

MAPS = "/api/v1/namespaces/shop/configmaps"


class LocalEdge:
    def __init__(self, store, folder, http, port):
        self.store, self.folder, self.http, self.port = store, folder, http, port
        self.commit = store.commit

    async def get(self, path, code=200, headers=None, **query):
        async with self.http.get(path, params=query, headers=headers) as response:
            assert response.status == code, await response.text()
            return await response.json()

    async def names(self, path=MAPS, **query):
        return [obj["metadata"]["name"] for obj in (await self.get(path, **query))["items"]]

    async def version(self):
        return (await self.get(MAPS))["metadata"]["resourceVersion"]

    async def watch(self, **query):
        return await self.http.get(MAPS, params={"watch": "true", **query})

    async def start_kubectl(self, *arguments):
        return await asyncio.create_subprocess_exec(
            program("kubectl"),
            f"--kubeconfig={self.folder / 'kubeconfig'}",
            *arguments,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={"HOME": str(self.folder), "PATH": os.defpath},
        )

    async def kubectl(self, line, code=0):
        process = await self.start_kubectl("-n", "shop", *line.split())
        output = (await process.communicate())[0].decode()
        assert process.returncode == code, output
        return output


async def is_kubelet(read):
    return read.user_agent.startswith("kubelet/")


_certificate = functools.cache(make_certificate)


@asynccontextmanager
async def serve_local_edge(folder, host="127.0.0.1", port=0, *, shared_certificate=True, **options):
    """Making a certificate takes a subprocess, so all but the tests of that share one."""
    if shared_certificate and not (folder / "local-api.pem").exists():
        (folder / "local-api.pem").write_text(_certificate())
        (folder / "kubelet-client.pem").write_text(_certificate(for_client=True))
    with open_store(folder) as store:
        async with serve_local_api(
            store, folder, (host, port), "till-1", read_guard=is_kubelet, **options
        ) as (_, port):
            config = yaml.safe_load((folder / "kubeconfig").read_text())
            async with aiohttp.ClientSession(
                config["clusters"][0]["cluster"]["server"],
                connector=aiohttp.TCPConnector(
                    ssl=ssl.create_default_context(cafile=folder / "local-api.pem")
                ),
                headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            ) as http:
                yield LocalEdge(store, folder, http, port)


async def event(response):
    async with asyncio.timeout(30):
        line = json.loads(await response.content.readline())
    return line["type"], line["object"]


async def events(response, count):
    found = [await event(response) for _ in range(count)]
    return [f"{kind} {obj.get('code') or obj['metadata'].get('name', '')}".strip() for kind, obj in found]
