"""The image flags, and the back end that they choose."""

import socket
import sys
from pathlib import Path

import pytest

from edgecore.images.choice import choose_backend, image_options
from edgecore.images.embedded import EmbeddedBackend
from kubetether.errors import UserError
from lab.process import run


def options(folder=Path("unused"), endpoint="none", registries=None, rate=None, percent=80):
    return image_options(folder, endpoint, registries, rate, percent)


@pytest.mark.parametrize(
    ("text", "rate"),
    [("900", 900), ("500K", 500_000), ("2MiB", 2 << 20), ("1.5 MB/s", 1_500_000), ("", None)],
)
def test_a_rate_is_bytes_a_second(text, rate):
    assert options(rate=text).pull_bytes_per_second == rate


def test_registries_and_endpoints_are_normalised():
    chosen = options(endpoint="/a/b.sock", registries=["http://Shop.lan:5000/", "[fd00::1]:80"])
    assert (chosen.cri_endpoint, chosen.plain_http) == ("unix:///a/b.sock", {"shop.lan:5000", "[fd00::1]:80"})


@pytest.mark.parametrize(
    ("flag", "wrong"),
    [
        *(("--pull-rate", {"rate": text}) for text in ("0", "-1", "fast", "8Mbit", "8Mb")),
        *(("--cri-endpoint", {"endpoint": text}) for text in ("tcp://a:1", "unix://run/a", "/" + "a" * 200)),
        *(("--insecure-registry", {"registries": [text]}) for text in ("", "a.b/c", "shop", "me:secret@a.b")),
        *(("--max-used-percent", {"percent": number}) for number in (-1, 101, float("nan"))),
    ],
)
def test_a_wrong_flag_is_named(flag, wrong):
    with pytest.raises(UserError, match=flag) as caught:
        options(**wrong)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("flag", "wrong"),
    [
        *(("--image-base-limit", {"base_limit": text}) for text in ("0", "-1G", "50%", "")),
        *(("--release-images-after", {"release_after": text}) for text in ("7", "never", "1w")),
    ],
)
def test_a_wrong_flag_for_bases_is_named(flag, wrong):
    with pytest.raises(UserError, match=flag):
        image_options(Path("unused"), "none", None, None, **wrong)


def test_the_flag_decides_and_then_the_first_socket_that_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sockets = [tmp_path / name for name in ("absent", "file", "first", "second")]
    sockets[1].touch()
    embedded = choose_backend(options(tmp_path, None), sockets)
    assert isinstance(embedded, EmbeddedBackend)
    for name in ("first", "second"):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(name)
    assert choose_backend(options(tmp_path, None), sockets).endpoint == f"unix://{sockets[2]}"
    assert choose_backend(options(tmp_path, "unix:///given"), sockets).endpoint == "unix:///given"
    assert choose_backend(options(tmp_path, "none"), sockets) is embedded
    for stopped in sockets[2:]:
        stopped.unlink()
    assert choose_backend(options(tmp_path, None), sockets).endpoint == f"unix://{sockets[2]}"


def test_no_back_end_is_loaded_until_it_is_chosen():
    script = "import sys, edgecore.cli, edgecore.images.choice, edgecore.images.checks; print(*sys.modules)"
    loaded = set(run([sys.executable, "-c", script]).stdout.split())
    assert "edgecore.images.choice" in loaded and not loaded & {"grpclib", "edgecore.images.embedded"}
