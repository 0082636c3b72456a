"""Which logins a device tries for an image, and in which order. The rules are the kubelet's."""

import base64
import json
from types import SimpleNamespace

import pytest

from bus.registry.errors import ImageError
from cloudcore.controllers.prepull.logins import logins_in
from edgecore.images.prepull import _pull_with_logins
from proto.work.image_names import parse_reference
from proto.work.items import make_work, read_work
from proto.work.prepull import PULL_KIND, PullWork, RegistryLogin

IMAGE = "r.example.com/team/app:1"
NONE = "anonymous"


def encoded(text):
    return base64.b64encode(text if isinstance(text, bytes) else text.encode()).decode()


def secret(config, kind="dockerconfigjson"):
    text = config if isinstance(config, bytes) else json.dumps(config)
    return {"type": f"kubernetes.io/{kind}", "data": {f".{kind}": encoded(text)}}


def user(name):
    return {"username": name, "password": "p"}


def auths(entries):
    return secret({"auths": entries})


async def tried(image, *secrets):
    """The logins that a registry which refuses them all is shown."""
    reference, seen = parse_reference(image), []

    async def refuse(_, login):
        seen.append(f"{login.username}:{login.password}{login.identity_token}" if login else NONE)
        raise ImageError("unauthorized")

    logins = [login for each in secrets for _, login in logins_in(each, {reference.registry})]
    work = PullWork("job", (image,), logins={reference.registry: tuple(logins)})
    received = read_work(make_work(PULL_KIND, "work", work).body, PullWork)
    with pytest.raises(ImageError):
        await _pull_with_logins(SimpleNamespace(pull=refuse), reference, received)
    return [login.removesuffix(":p") for login in seen]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (secret({"r.example.com": user("old")}, "dockercfg"), ["old"]),
        (secret({"Auths": {"r.example.com": {"UserName": "a", "PASSWORD": "p"}}}), ["a"]),
        (secret({"auths": {"r.example.com": {"Auth": encoded("a:p")}}, "HttpHeaders": {}}), ["a"]),
        (auths({"r.example.com": {"auth": encoded("ab:p").rstrip("=")}}), ["ab"]),
        (auths({"r.example.com": {"auth": "YWJj\r\nZDpw\n"}}), ["abcd"]),
        (auths({"r.example.com": {"auth": encoded("a:p:q"), "username": None}}), ["a:p:q"]),
        (auths({"r.example.com": user("stale") | {"auth": encoded("a:p")}}), ["a", "stale"]),
        (auths({"r.example.com": user("a") | {"auth": encoded("a:p")}}), ["a"]),
        (auths({"r.example.com": user("a") | {"auth": "?"}}), ["a"]),
        (auths({"r.example.com": user("a") | {"identitytoken": "-token"}}), ["a", "a:p-token"]),
        (auths({"r.example.com": user("a") | {"identitytoken": 1}}), ["a"]),
        (auths({"r.example.com": user("a"), "other.org": {"auth": "?"}, "[": 1, "": None}), ["a"]),
        (auths({"r.example.com": user("a"), "*.example.com": None}), ["a", NONE]),
        (secret(b'{"auths": {"r.example.com": {"auth": "YTpw", "email": "\xe9"}}}'), ["a"]),
        (secret(b'\xef\xbb\xbf{"auths": {"r.example.com": {"auth": "YTpw"}}}\r\n'), ["a"]),
        (secret({"credsStore": "desktop"}), [NONE]),
        (secret({"auths": None}), [NONE]),
        (secret(None), [NONE]),
        (secret(b""), [NONE]),
    ],
)
async def test_every_form_of_secret_is_taken(given, expected):
    assert await tried(IMAGE, given) == expected


@pytest.mark.parametrize(
    ("key", "image", "matches"),
    [
        ("https://r.example.com", IMAGE, True),
        ("http://r.example.com/v1/", IMAGE, True),
        ("https://r.example.com/v2", IMAGE, True),
        ("https://ann@R.Example.com/v2/team?x=1", IMAGE, True),
        ("r.example.com/te", IMAGE, True),
        ("r.*.*", IMAGE, True),
        ("r*.example.com/team/app", IMAGE, True),
        ("r.exa[l-n]ple.com", IMAGE, True),
        ("*.com", IMAGE, False),
        ("example.com", IMAGE, False),
        ("r.example.com:443", IMAGE, False),
        ("r.example.com", "r.example.com:5000/app", False),
        ("*.example.com:5000", "r.example.com:5000/app", True),
        ("r.*.*", "r.example:5000/app", False),
        ("[::1]:5000", "[::1]:5000/app", True),
        ("https://index.docker.io/v1/", "nginx", True),
        ("index.docker.io", "docker.io/library/nginx", True),
        ("docker.io/library", "nginx", True),
        ("*.docker.io", "registry-1.docker.io/library/nginx", True),
        ("*.*.io", "nginx", False),
        ("https://index.docker.io/v1/", "localhost/app", False),
    ],
)
async def test_a_key_matches_by_host_port_and_path(key, image, matches):
    assert await tried(image, auths({key: user("a")})) == ["a" if matches else NONE]


async def test_the_most_specific_key_goes_first_and_then_the_earlier_secret():
    first = auths({"*.example.com": user("star"), "r.example.com": user("host-1")})
    second = auths({"https://r.example.com/v2/": user("host-2"), "r.example.com/team": user("team")})
    assert await tried(IMAGE, first, second, first) == ["team", "host-1", "host-2", "star"]


async def test_a_login_for_another_path_is_the_last_resort():
    assert await tried(IMAGE, auths({"r.example.com/other": user("other")})) == [NONE, "other"]
    both = auths({"r.example.com/zoo": user("other"), "r.example.com/team": user("team")})
    assert await tried(IMAGE, both) == ["team", "other"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (auths({"r.example.com": {"auth": encoded("hunter2")}}), "not user:password"),
        (auths({"r.example.com": {"username": "a", "password": ["hunter2"]}}), "password is not text"),
        (auths({"r.example.com": "hunter2"}), "not a map"),
        (auths(["hunter2"]), "not a map"),
        (secret(b"hunter2", "dockercfg"), r"\.dockercfg that is not JSON"),
    ],
)
async def test_a_broken_login_for_the_registry_is_named_and_never_quoted(given, cause):
    with pytest.raises(ValueError, match=cause) as error:
        await tried(IMAGE, given)
    assert "hunter2" not in str(error.value)


async def test_one_refused_login_does_not_hide_why_another_failed():
    async def fail(_, login):
        raise ImageError("the disk is full" if login.username == "right" else "unauthorized")

    logins = tuple(RegistryLogin(name, "p") for name in ("right", "wrong", "worse"))
    work = PullWork("job", (IMAGE,), logins={"r.example.com": logins})
    with pytest.raises(ImageError, match=r"^the disk is full; unauthorized$"):
        await _pull_with_logins(SimpleNamespace(pull=fail), parse_reference(IMAGE), work)


def logins_by_registry(config, *registries):
    data = {".dockerconfigjson": base64.b64encode(json.dumps(config).encode()).decode()}
    return dict(logins_in({"data": data}, set(registries)))


def test_a_registry_gets_only_its_own_login():
    auths = {
        "https://index.docker.io/v1/": {"auth": base64.b64encode(b"hub:pass:word").decode()},
        "*.example.com": {"username": "star", "password": "p"},
        "other.example.org:5000": {"username": "other", "password": "p"},
    }
    registries = (
        "docker.io",
        "a.example.com",
        "a.example.com:5000",
        "a.example.com.evil.org",
        "other.example.org",
    )
    assert logins_by_registry({"auths": auths}, *registries) == {
        "docker.io": RegistryLogin("hub", "pass:word", scope="docker.io"),
        "a.example.com": RegistryLogin("star", "p", scope="*.example.com"),
    }


def test_the_flat_form_needs_an_address_only_among_several_registries():
    flat = {"username": "u", "password": "p", "registry_token": "t"}
    assert logins_by_registry(flat, "a.io") == {"a.io": RegistryLogin("u", "p", "", "t", "a.io")}
    assert logins_by_registry(flat | {"server_address": "b.io"}, "a.io", "b.io").keys() == {"b.io"}
    with pytest.raises(ValueError, match="server_address"):
        logins_by_registry(flat, "a.io", "b.io")
