"""A planner on a real registry, and what tests read from its plans."""

import gzip
import io
import random
from contextlib import aclosing

from prometheus_client import REGISTRY

from bus.registry.documents import digest_of, native_platforms
from cloudcore.images.planner import ImagePlanner
from cloudcore.settings import ImageSettings
from edgecore.images.link.base_file import BaseFile, write_base
from edgecore.images.link.rebuild import rebuilt_chunks
from proto.images.exchange import BaseImage, SendLayers
from proto.work.image_names import parse_reference
from support.registry_front import challenge

PLATFORMS = tuple(native_platforms())
OLD = random.Random(1).randbytes(400_000)
NEW = OLD[:200_000] + random.Random(2).randbytes(4096) + OLD[204_096:]
OTHER = random.Random(3).randbytes(400_000)


class Replica:
    """A planner that reads the registry through one server."""

    def __init__(self, registry, server, folder, cache_bytes=2**30, scheme="http", ca=b"", leader=None):
        self.registry, self.host = registry, f"127.0.0.1:{server.port}"
        self.planner = ImagePlanner(ImageSettings({self.host: scheme}, folder, cache_bytes, ca), leader)

    def request(self, name, bases=(), partial=()):
        """For the first layer of each image."""
        named = [
            BaseImage(f"{self.host}/{base.partition(':')[0]}@{image(self.registry, base).top.digest}", (0,))
            for base in bases
        ]
        digest = image(self.registry, name).top.digest
        return SendLayers(f"{self.host}/{name}", PLATFORMS, digest, (0,), tuple(named), tuple(partial))

    async def describe(self, name, logins=(None,)):
        return await self.planner.describe(parse_reference(f"{self.host}/{name}"), PLATFORMS, logins)

    async def fetch(self, name, bases=(), partial=(), logins=(None,)):
        return await read(await self.planner.plan(self.request(name, bases, partial), logins))


async def read(transfer):
    (planned,) = transfer.plan.layers
    async with aclosing(transfer.payload(planned)) as chunks:
        return planned, b"".join([chunk async for chunk in chunks])


def image(registry, name):
    return registry.images[f"{registry.address}/{name}"]


def blob(registry, name):
    return image(registry, name).layers[0]


def tar(registry, name):
    return gzip.decompress(blob(registry, name).content)


def rebuilt(planned, recipe, base, folder):
    assert planned.bases == (digest_of(base),)
    write_base([base], folder / "base", digest_of(base), len(base))
    return b"".join(rebuilt_chunks(io.BytesIO(recipe), [BaseFile(folder / "base")], planned.tar_bytes))


def recipes(result="made"):
    return REGISTRY.get_sample_value("kubetether_image_recipes_total", {"result": result})


def wanting_login(more=lambda request: None):
    async def quirk(request):
        is_known = request.headers.get("Authorization") == "Basic dXNlcjpzZXNhbWU="
        return more(request) if is_known else challenge('Basic realm="lab"')

    return quirk
