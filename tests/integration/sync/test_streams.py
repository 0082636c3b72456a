"""Streams between the real programs, to which the lab has added its test services."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.bench.stream_programs import exchange, time_echoes, use_stream_programs
from lab.waiting import until

NODE = "till"
SEVERAL_WINDOWS_BYTES = 2_500_000


@pytest.fixture(scope="module")
def edge(module_site):
    use_stream_programs(module_site)
    return module_site.add_edge(NODE, relay=True)


@pytest.fixture
def programs(module_site, edge):
    programs = {"cloudcore": module_site.cloud, "edgecore": edge}
    until(lambda: not any(exchange(one, NODE, "echo").reason for one in programs.values()), "a session")
    return programs


@pytest.fixture(params=["cloudcore", "edgecore"])
def opener(request, programs):
    return programs[request.param]


def test_a_bulk_stream_carries_both_directions_at_once(opener):
    result = exchange(opener, NODE, "echo", write_bytes=SEVERAL_WINDOWS_BYTES)
    assert (result.read_bytes, result.reason) == (SEVERAL_WINDOWS_BYTES, "")
    assert result.start.encode("latin-1") == bytes(range(256)) * 4


def test_an_interactive_stream_answers_each_byte(opener):
    assert len(time_echoes(opener, NODE, 3, 0)) == 3


def test_the_answer_follows_a_half_close(opener):
    result = exchange(opener, NODE, "sink", write_bytes=1234)
    assert (result.start, result.reason) == ("1234", "")


def test_a_reset_brings_its_cause(opener):
    result = exchange(opener, NODE, "fail", "the disk is full")
    assert (result.reason, result.cause) == ("failed", "the disk is full")


@pytest.mark.parametrize(("name", "peer"), [("cloudcore", "edgecore"), ("edgecore", "cloudcore")])
def test_an_unknown_service_is_refused_by_name(programs, name, peer):
    result = exchange(programs[name], NODE, "teleport")
    assert result.reason == "unknown-service"
    assert result.cause.startswith(peer) and "no service 'teleport'" in result.cause


@pytest.mark.parametrize(("name", "peer"), [("cloudcore", "edgecore"), ("edgecore", "cloudcore")])
def test_a_stream_fails_when_its_session_ends(programs, edge, name, peer):
    before = edge.link.bytes_total
    with ThreadPoolExecutor(1) as thread:
        endless = thread.submit(exchange, programs[name], NODE, "source", str(10**12))
        until(lambda: edge.link.bytes_total > before + SEVERAL_WINDOWS_BYTES, "the stream to flow")
        programs[peer].restart()
    assert endless.result().reason == "offline"
    assert endless.result().read_bytes > 0
