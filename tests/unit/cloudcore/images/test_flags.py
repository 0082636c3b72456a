"""The flags for images, as people type them."""

from pathlib import Path

import pytest

from bus.registry.errors import ImageError
from cloudcore.images.flags import parse_image_settings, parse_sandbox_image
from cloudcore.images.planner import ImagePlanner
from cloudcore.images.registries import ListedRegistries
from kubetether.errors import UserError
from proto.work.image_names import parse_reference


def settings(*urls, ca=None, folder=None, size="10GiB"):
    return parse_image_settings(urls, ca, folder, size, None)


@pytest.mark.parametrize(
    ("url", "registry", "scheme"),
    [
        ("https://ghcr.io", "ghcr.io", "https"),
        (" HTTPS://GHCR.io:443/ ", "ghcr.io", "https"),
        ("quay.io", "quay.io", "https"),
        ("localhost:5000", "localhost:5000", "https"),
        ("http://127.0.0.1:5000/v2/", "127.0.0.1:5000", "http"),
        ("http://[::1]:5000", "[::1]:5000", "http"),
        ("https://index.docker.io/v1/", "docker.io", "https"),
        ("registry-1.docker.io", "docker.io", "https"),
    ],
)
def test_a_registry_is_read_as_image_names_have_it(url, registry, scheme):
    assert settings(url).registries == {registry: scheme}


@pytest.mark.parametrize(
    "url", ["", "ghcr.io/shop", "ghcr.io,quay.io", "oci://ghcr.io", "*.example.com", "a.io:0", "a.io:70000"]
)
def test_what_is_not_one_registry_is_refused(url):
    with pytest.raises(UserError, match=r"--image-registry .* is not the address of one registry"):
        settings(url)


def test_a_login_in_the_address_is_refused_and_not_shown():
    with pytest.raises(UserError, match="pull Secret") as raised:
        settings("https://user:sesame@ghcr.io")
    assert "sesame" not in str(raised.value)


def test_a_registry_has_one_scheme():
    with pytest.raises(UserError, match="with http and with https"):
        settings("http://a.io:5000", "a.io:5000")


def test_only_the_listed_host_and_port_may_be_read():
    registries = ListedRegistries(settings("docker.io", "https://ghcr.io"))
    for name in ("nginx", "index.docker.io/library/nginx", "ghcr.io/shop/app", "ghcr.io:443/shop/app"):
        registries.require(parse_reference(name))
    for name in ("ghcr.io:5000/shop/app", "eu.ghcr.io/shop/app"):
        with pytest.raises(ImageError, match="--image-registry"):
            registries.require(parse_reference(name))


@pytest.mark.parametrize("size", ["10", "lots", "0GB"])
def test_a_size_that_cannot_be_meant_is_refused(size):
    with pytest.raises(UserError, match="--cache-size"):
        settings(size=size)


def test_the_cache_is_in_the_users_cache_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert settings().cache_folder == Path("/home/ada/.cache/kubetether")
    assert settings(folder=Path("~/layers")).cache_folder == Path("/home/ada/layers")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert settings().cache_folder == Path("/scratch/kubetether")


@pytest.mark.parametrize("content", [b"", b"not a certificate"])
def test_a_ca_file_without_a_certificate_is_refused(tmp_path, content):
    (tmp_path / "ca.pem").write_bytes(content)
    with pytest.raises(UserError, match="holds no certificate"):
        settings(ca=tmp_path / "ca.pem")


def test_a_sandbox_image_is_an_image_name():
    assert str(parse_sandbox_image("pause:3.10")) == "docker.io/library/pause:3.10"
    with pytest.raises(UserError, match="--sandbox-image"):
        parse_sandbox_image("https://registry.k8s.io/pause")


async def test_the_cache_folder_is_checked_at_the_start_and_only_with_a_registry(tmp_path):
    (tmp_path / "file").touch()
    await ImagePlanner(settings(folder=tmp_path / "cache")).run()
    assert not (tmp_path / "cache").exists()
    with pytest.raises(UserError, match=r"cannot use --cache-dir .*/file/cache: Not a directory"):
        await ImagePlanner(settings("ghcr.io", folder=tmp_path / "file/cache")).run()
    with pytest.raises(UserError, match=r"cannot use --cache-dir .*/file: it is not a folder"):
        await ImagePlanner(settings("ghcr.io", folder=tmp_path / "file")).run()
