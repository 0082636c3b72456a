"""The mirror's address, and the configuration that is printed for containerd."""

import re
import tomllib
from pathlib import Path

import pytest

from edgecore.images.mirror.address import parse_mirror_listen
from edgecore.images.mirror.hosts_file import hosts_file
from kubetether.errors import UserError


@pytest.mark.parametrize(
    ("text", "local_api_port", "expected"),
    [
        (None, 10550, ("127.0.0.1", 10552)),
        (None, 0, ("127.0.0.1", 0)),
        ("localhost:7000", 0, ("127.0.0.1", 7000)),
        (" [::1]:7000", 10550, ("::1", 7000)),
    ],
)
def test_its_port_is_fixed_unless_the_local_apis_is_not(text, local_api_port, expected):
    assert parse_mirror_listen(text, local_api_port) == expected


@pytest.mark.parametrize(
    "text", ["", "10552", ":10552", "0.0.0.0:10552", "10.0.0.5:1", "https://127.0.0.1:10552"]
)
def test_an_address_that_is_not_on_loopback_is_refused_with_an_example(text):
    with pytest.raises(UserError, match=r"such as 127\.0\.0\.1:10552"):
        parse_mirror_listen(text)


def test_the_hosts_file_leaves_no_registry_to_fall_back_to_and_its_comments_are_toml_too():
    text = hosts_file("[::1]:7000", Path('/data "ä"'))
    assert tomllib.loads(text) == {
        "server": "https://[::1]:7000",
        "capabilities": ["pull", "resolve"],
        "ca": '/data "ä"/local-api.pem',
        "client": '/data "ä"/kubelet-client.pem',
        "host": {},
    }
    plugins = tomllib.loads("\n".join(re.findall(r"(?m)^#   (.*)", text)))["plugins"]
    setting = {"registry": {"config_path": "/etc/containerd/certs.d"}}
    assert plugins == {"io.containerd.grpc.v1.cri": setting, "io.containerd.cri.v1.images": setting}
