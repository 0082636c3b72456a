import json
import random

import pytest

from cloudcore.kube import list_body
from cloudcore.kube.list_body import ListBody

AWKWARD = ["{", "}", '"', "\\", "},{", '},{"a', '"items":[', "]", ",", ":", "é", "x"]


def text(rng):
    return "".join(rng.choices(AWKWARD, k=rng.randrange(5)))


def tree(rng, depth):
    def value():
        shape = rng.randrange(3) if depth else 0
        if shape == 0:
            return text(rng)
        return tree(rng, depth - 1) if shape == 1 else [tree(rng, depth - 1) for _ in range(rng.randrange(4))]

    return {rng.choice(["items", text(rng)]): value() for _ in range(rng.randrange(4))}


def parts_of(data, chunk_bytes):
    body = ListBody()
    parts = [body.feed(data[at : at + chunk_bytes]) for at in range(0, len(data), chunk_bytes)]
    return [*filter(None, parts), body.rest()]


@pytest.mark.parametrize("metadata_first", [True, False])
def test_the_parts_hold_every_object_whatever_its_strings_and_nesting(monkeypatch, metadata_first):
    monkeypatch.setattr(list_body, "_PART_BYTES", 40)
    for seed in range(150):
        rng = random.Random(seed)
        items = [{"metadata": text(rng)} | tree(rng, 3) for _ in range(20)]
        page = {"metadata": {"continue": "next"}, "items": items}
        data = json.dumps(page, separators=(",", ":"), sort_keys=not metadata_first, ensure_ascii=False)
        parts = [json.loads(part) for part in parts_of(data.encode(), rng.randrange(1, 50))]
        assert [obj for part in parts for obj in part["items"]] == items, seed
        assert len(parts) > 1 and parts[-1]["metadata"] == page["metadata"]


def test_large_objects_after_many_small_ones_come_in_small_parts():
    items = [{"data": "x"}] * 5000 + [{"data": "x" * (400 << 10)}] * 30
    parts = parts_of(json.dumps({"items": items}, separators=(",", ":")).encode(), 64 << 10)
    assert max(map(len, parts)) < 1 << 20


def test_indented_json_comes_whole():
    data = json.dumps({"items": [{"data": "x" * (400 << 10)}] * 4}, indent=1).encode()
    assert parts_of(data, 64 << 10) == [data]
