"""How `cloudcore image cost` words its answer, and what it exits with."""

import pytest
import typer

from cloudcore.cli import image
from cloudcore.cli.views.image_cost import exit_code, raise_common_failure, table
from cloudcore.controllers.images.node_cost import CostState, NodeCost
from kubetether.errors import UserError

SIZES = {"bytes": 10_240, "direct_bytes": 20 << 20, "disk_bytes": 40 << 20, "free_bytes": 1 << 30}


def planned(name, fits_disk=True, fits_budget=True, **more):
    return NodeCost(
        name, CostState.PLANNED, "", "d", fits_disk=fits_disk, fits_budget=fits_budget, **SIZES, **more
    )


def offline(name):
    return NodeCost(name, CostState.OFFLINE, "it is offline", "d", max_bytes=21 << 20)


def failed(name, cause="not built for arm\x1b[2J"):
    return NodeCost(name, CostState.FAILED, cause)


def test_the_table_never_shows_a_bound_as_a_known_cost():
    costs = [planned("a"), planned("b", fits_budget=False, budget_left_bytes=2048), failed("c")]
    lines = table([*costs, *map(offline, "defg")])
    assert [" ".join(line.split()) for line in lines[:5]] == [
        "NODE STATE BYTES DIRECT PULL FITS DISK FITS BUDGET",
        "a planned 10.0KiB 20.0MiB yes (needs 40.0MiB of 1.0GiB) yes (no budget)",
        "b planned 10.0KiB 20.0MiB yes (needs 40.0MiB of 1.0GiB) NO (2.0KiB left)",
        "c failed ? ? ? ?",
        "d offline up to 21.0MiB up to 21.0MiB ? ?",
    ]
    assert lines[-3] == "The 2 planned nodes would take 20.0KiB, and 40.0MiB with direct pulls."
    assert lines[-2].startswith("c: not built for arm") and lines[-2].isprintable()
    assert lines[-1] == "d, e, f and 1 more: it is offline"


@pytest.mark.parametrize(
    ("costs", "code"),
    [
        ([planned("a")], 0),
        ([planned("a"), offline("b")], 4),
        ([planned("a", fits_disk=False), offline("b")], 3),
        ([planned("a", fits_budget=False)], 3),
        ([planned("a"), failed("b")], 3),
    ],
)
def test_the_exit_code_is_0_only_if_the_image_is_known_to_fit_everywhere(costs, code):
    assert exit_code(costs) == code


def test_only_a_failure_that_all_nodes_share_replaces_the_table():
    raise_common_failure("till:1", [failed("a"), planned("b")])
    raise_common_failure("till:1", [offline("a"), offline("b")])
    with pytest.raises(UserError, match="cannot read till:1: not found"):
        raise_common_failure("till:1", [failed("a", "not found"), failed("b", "not found")])


@pytest.mark.parametrize(
    ("cause", "has_secret", "remedy"),
    [
        ("the layer is too large; raise --cache-size", False, "raise --cache-size"),
        ("unauthorized: it wants a login", False, "check its name, and give --secret for a private image"),
        ("unauthorized: it refuses the login", True, "check its name, and the login in --secret"),
        ("the manifest was not found", False, "check its name, and what the registry has under it"),
    ],
)
def test_the_remedy_fits_the_cause(cause, has_secret, remedy):
    with pytest.raises(UserError) as raised:
        raise_common_failure("till:1", [failed("a", cause)], has_secret=has_secret)
    assert raised.value.remedy == remedy


@pytest.mark.parametrize(
    ("check", "value", "hint"),
    [
        (image._check_image, "https://ghcr.io/shop/till:1", "is a URL"),
        (image._check_image, "ghcr.io/Shop/till", "lower-case"),
        (image._check_image, "till@sha256:abc", "64 hex digits"),
        (image._check_selector, "region in north", "region=north"),
        (image._check_secrets, ["login"], "NAMESPACE/NAME"),
        (image._check_secrets, ["shop/a,shop/b"], "NAMESPACE/NAME"),
    ],
)
def test_a_bad_argument_is_refused_with_a_hint(check, value, hint):
    with pytest.raises(typer.BadParameter, match=hint):
        check(value)
