"""A real edgecore's resident memory, once it has received its objects and served them."""

from collections.abc import Iterator

from lab.bench.figures import MEBIBYTES, Figure
from lab.bench.fixture import Fixture
from lab.bench.meters import resident_mebibytes
from lab.waiting import LabError
from proto.limits import KIB

EDGECORE_MEBIBYTES = 60


def memory(fixture: Fixture, count: int = 1000) -> Iterator[Figure]:
    (edge,) = fixture.add_edges(relay=False)
    empty = resident_mebibytes(edge)
    fixture.create(range(count), 4 * KIB)
    # The policy comes last, so that the objects arrive in one burst, as on a new device.
    fixture.add_policy()
    fixture.wait_stored(edge, count)
    if (served := len(edge.api.list("ConfigMap", fixture.namespace))) != count:
        raise LabError(f"{edge.name} serves {served} ConfigMaps of {count}")
    resident = resident_mebibytes(edge)
    context = f"peak {resident_mebibytes(edge, peak=True):.1f} MiB; empty: {empty:.1f} MiB"
    yield Figure(
        f"edgecore, resident, holding {count:,} objects of 4 KiB",
        resident,
        EDGECORE_MEBIBYTES,
        MEBIBYTES,
        context,
    )
