"""The steps of docs/guides/shop.md, in two shops that cannot reach each other."""

import json
import math

import pytest

from lab.waiting import until, until_equal
from lab.world.device import DeviceSpec
from lab.world.example_shop import NAMESPACE, ask_till, build_example
from lab.world.shop import Shop
from support.pod_clients import in_pod

pytestmark = pytest.mark.isolated
after = pytest.mark.after

NODES = "till-1", "till-2"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("example")) as shop:
        build_example(shop, *map(DeviceSpec, NODES))
        yield shop


def celsius(api):
    return math.ceil(api.get("Freezer", "ice-cream", NAMESPACE)["status"]["celsius"])


def set_target(shop, target):
    patch = json.dumps({"spec": {"targetCelsius": target}})
    shop.kubectl("patch", "-n", NAMESPACE, "freezer", "ice-cream", "--type=merge", "-p", patch)


def wait_for_price(device, price):
    until_equal(lambda: ask_till(device), f"Tea costs {price} at {device.name}", "the till", 120)


def test_each_till_finds_the_price_service_by_name_and_answers_from_its_own_shop(shop):
    for device in shop.devices.values():
        wait_for_price(device, "2.50")
        assert {ask_till(device) for _ in range(20)} == {f"Tea costs 2.50 at {device.name}"}


def test_the_freezer_reports_its_temperature(shop):
    assert celsius(shop.api) == -18
    table = shop.kubectl("get", "-n", NAMESPACE, "freezers").stdout.split()
    assert table[:-1] == ["NAME", "NODE", "TARGET", "CELSIUS", "ice-cream", "till-1", "-18"]


def test_the_other_shops_pod_has_the_right_but_cannot_write_that_freezers_status(shop):
    other = shop.devices["till-2"]
    [pod] = other.api.names("Pod", NAMESPACE, labels="app=thermometer")
    patch = """kubectl patch freezer ice-cream --subresource=status --type=merge -p '{"status": {"celsius": 30}}'"""
    refusal = in_pod(other, pod, patch, check=False, namespace=NAMESPACE).stderr
    assert "NotFound" in refusal
    assert celsius(shop.api) == -18


@after("test_each_till_finds_the_price_service_by_name_and_answers_from_its_own_shop")
def test_a_new_price_reaches_every_till(shop):
    shop.kubectl("patch", "-n", NAMESPACE, "configmap", "prices", "-p", '{"data": {"tea": "2.80"}}')
    for device in shop.devices.values():
        wait_for_price(device, "2.80")


@after("test_a_new_price_reaches_every_till", "test_the_freezer_reports_its_temperature")
def test_the_shop_works_offline_and_after_a_restart_at_a_new_address_and_then_catches_up(shop):
    till = shop.devices["till-1"]

    def local():
        return till.api.get("Freezer", "ice-cream", NAMESPACE)

    def wait_for_a_new_reading():
        before = local()["status"]
        until(lambda: local()["status"] != before, "a new reading on the device", 120)

    set_target(shop, -22)
    until_equal(lambda: local()["spec"]["targetCelsius"], -22, "the new target")
    till.machine.link.cut()
    wait_for_price(till, "2.80")
    until_equal(lambda: celsius(till.api), -22, "a reading while offline")

    till.machine.power_off()
    till.machine.power_on(new_address=True)
    assert celsius(till.api) == -22
    wait_for_price(till, "2.80")
    wait_for_a_new_reading()
    assert "ice-cream" in till.edgecore("get", "freezers", "-n", NAMESPACE).stdout

    stale = shop.api.get("Freezer", "ice-cream", NAMESPACE)
    till.machine.link.restore()
    until(
        lambda: shop.api.get("Freezer", "ice-cream", NAMESPACE) != stale,
        "a reading to reach the cluster",
        120,
    )
    assert celsius(shop.api) == -22
