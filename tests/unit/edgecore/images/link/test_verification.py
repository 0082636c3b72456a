"""Every document must be the one that the name, or the document before it, points to."""

import json

import pytest

from bus.registry.documents import digest_of
from bus.registry.errors import ImageError
from edgecore.images.link.verification import verify_documents
from lab.images import build_image
from proto.work.image_names import parse_reference

AMD, ARM = "linux/amd64/v1", "linux/arm/v7"
IMAGE = build_image([b"a", b"b"], platforms=[ARM, AMD])
INDEX, MANIFEST, CONFIG = IMAGE.top.content, IMAGE.manifests[AMD].content, IMAGE.configs[AMD].content
OF_ARM = IMAGE.manifests[ARM].content, IMAGE.configs[ARM].content


def verify(*documents, name="app:1", platforms=(AMD,)):
    return verify_documents(parse_reference(name), documents, platforms)


def with_config(**fields):
    config = json.dumps(json.loads(CONFIG) | fields).encode()
    manifest = json.loads(MANIFEST) | {"config": {"digest": digest_of(config), "size": len(config)}}
    return json.dumps(manifest).encode(), config


@pytest.mark.parametrize("algorithm", ["sha256:", "sha512:"])
def test_an_image_has_the_digest_of_its_first_document(algorithm):
    digest = digest_of(INDEX, algorithm)
    image = verify(INDEX, MANIFEST, CONFIG, name=f"app@{digest}")
    assert (image.digest, image.manifest_digest) == (digest, IMAGE.manifests[AMD].digest)
    assert [layer.digest for layer in image.layers] == [layer.digest for layer in IMAGE.layers]
    assert list(image.diff_ids) == json.loads(CONFIG)["rootfs"]["diff_ids"]


def test_a_digest_in_the_name_must_match():
    with pytest.raises(ImageError, match="does not match its digest"):
        verify(MANIFEST, CONFIG, name=f"app@{IMAGE.top.digest}")


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ((), "no manifest and config"),
        ((MANIFEST,), "no manifest and config"),
        ((INDEX, MANIFEST + b" ", CONFIG), "the manifest does not match"),
        ((INDEX, *OF_ARM), "the manifest does not match"),
        ((INDEX, MANIFEST, OF_ARM[1]), "the config does not match"),
        ((INDEX, MANIFEST), "an index in place of the manifest"),
        ((MANIFEST, MANIFEST, CONFIG), "a manifest in place of an index"),
        ((MANIFEST.replace(b'"size": %d' % len(CONFIG), b'"size": 1'), CONFIG), "the config does not match"),
        (OF_ARM, "not built for linux/amd64/v1; its platform is linux/arm/v7"),
        (with_config(os="windows"), "not built for linux/amd64"),
        (with_config(rootfs={"diff_ids": [digest_of(b"")]}), "2 layers, and the config has 1"),
        (with_config(rootfs={"diff_ids": ["sha256:../../a"] * 2}), "config cannot be read"),
        ((b"[" * 100_000, CONFIG), "manifest cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_documents_are_refused(documents, cause):
    with pytest.raises(ImageError, match=cause):
        verify(*documents)


def test_a_config_without_a_variant_runs_on_any_variant():
    assert verify(*with_config(architecture="arm"), platforms=["linux/arm/v6"]).diff_ids
