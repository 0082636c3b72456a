"""The retry decisions, on simulated time."""

import random
from itertools import pairwise

import pytest

from kubetether.backoff import backoff_seconds
from proto.transport.reconnect import ReconnectPolicy

SEEDS = range(50)
HOUR = 3600


def new_policy(seed, metered=False):
    return ReconnectPolicy(random.Random(seed), backoff_seconds, metered=metered)


def failing_attempts(policy, start, end, *, reached=False, refused=False, takes=0.0):
    """The times of the attempts, up to the first at or after `end`."""
    times = [start]
    while times[-1] < end:
        policy.attempting(times[-1])
        now = times[-1] + takes
        times.append(now + policy.failed(now, reached=reached, refused=refused))
    return times


def connection(policy, start, handshake_seconds, end, was_useful=False):
    """Returns the time of the next attempt."""
    policy.attempting(start)
    policy.connected(start + handshake_seconds)
    return end + policy.lost(end, was_useful=was_useful)


def gaps(times, since=0):
    return [later - earlier for earlier, later in pairwise(times) if earlier >= since]


@pytest.mark.parametrize("metered", [False, True])
@pytest.mark.parametrize(("handshake_seconds", "was_useful"), [(0.01, False), (1.2, False), (3.5, True)])
def test_a_link_that_is_reset_every_five_seconds_is_back_at_once_each_time(
    handshake_seconds, was_useful, metered
):
    for seed in SEEDS:
        policy, attempt_at = new_policy(seed, metered), 0
        for reset_at in range(5, 115, 5):
            attempt_at = connection(policy, attempt_at, handshake_seconds, reset_at, was_useful)
            assert attempt_at - reset_at < 0.21


@pytest.mark.parametrize("metered", [False, True])
@pytest.mark.parametrize("takes", [0, 4], ids=["rejected", "timed-out"])
def test_every_absence_of_47_seconds_is_tried_at_least_once_a_second(takes, metered):
    for seed in SEEDS:
        policy, now = new_policy(seed, metered), 0
        for _ in range(10):
            times = failing_attempts(policy, now, now + 47, takes=takes)
            assert max(gaps(times)) <= max(takes, 1) + 1e-9
            assert len(times) < 2 * 47
            now = connection(policy, times[-1], 0.5, times[-1] + 30)


@pytest.mark.parametrize(("metered", "least", "most"), [(False, 1.25, 2.5), (True, 5, 10)])
def test_a_long_outage_is_tried_less_often(metered, least, most):
    later = gaps(failing_attempts(new_policy(0, metered), 0, HOUR), since=181)
    assert least <= min(later) < max(later) <= most


@pytest.mark.parametrize(("metered", "least", "most"), [(False, 1.25, 2.5), (True, 300, 600)])
def test_a_hang_up_before_the_login_is_never_tried_every_second(metered, least, most):
    times = failing_attempts(new_policy(0, metered), 0, HOUR, reached=True)
    assert min(gaps(times, since=5)) >= 1.25
    assert least <= min(gaps(times, since=181)) < max(gaps(times)) <= most


@pytest.mark.parametrize(("metered", "most"), [(False, 60), (True, 600)])
def test_a_refusal_is_backed_off_from(metered, most):
    times = failing_attempts(new_policy(0, metered), 0, 2 * HOUR, reached=True, refused=True)
    assert most / 2 <= min(gaps(times)[12:]) < max(gaps(times)) <= most


def test_a_broker_that_drops_each_connection_after_the_login_is_backed_off_from():
    policy, times = new_policy(0), [0]
    while times[-1] < HOUR:
        times.append(connection(policy, times[-1], 0.1, times[-1] + 1))
    assert min(gaps(times)[9:]) >= 30


@pytest.mark.parametrize("handshakes", [(0.01, 0.01), (0.01, 3), (3, 3), (7, 7), (0.01, 0.01, 0.01)])
def test_devices_with_one_client_id_stop_disconnecting_each_other_so_often(handshakes):
    for seed in SEEDS:
        policies = [new_policy(f"{seed}-{device}") for device in range(len(handshakes))]
        login_at, holder, logins = dict(enumerate(handshakes)), None, []
        while not logins or logins[-1] < HOUR:
            device = min(login_at, key=login_at.get)
            now = login_at.pop(device)
            policies[device].attempting(now - handshakes[device])
            policies[device].connected(now)
            if holder is not None:
                login_at[holder] = now + policies[holder].lost(now) + handshakes[holder]
            holder = device
            logins.append(now)
        assert len(logins) / len(handshakes) < HOUR / 25


def test_a_connection_that_is_dropped_at_once_is_backed_off_from_even_if_a_frame_came():
    policy, times = new_policy(0), [0]
    while times[-1] < HOUR:
        times.append(connection(policy, times[-1], 0.1, times[-1] + 0.5, was_useful=True))
    assert min(gaps(times)[9:]) >= 30


def test_one_broken_handshake_after_a_long_absence_does_not_cost_a_metered_device_its_contact():
    policy = new_policy(0, metered=True)
    now = failing_attempts(policy, 0, HOUR)[-1]
    policy.attempting(now)
    assert policy.failed(now + 1, reached=True, refused=False) < 1
