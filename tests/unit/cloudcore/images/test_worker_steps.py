import gzip

import pytest

from bus.registry.documents import digest_of
from cloudcore.images import worker_steps

TAR = bytes(2_000_000)


@pytest.fixture
def blob(tmp_path):
    (path := tmp_path / "blob").write_bytes(gzip.compress(TAR))
    return path


@pytest.mark.parametrize("algorithm", ["sha256", "sha512"])
def test_the_diff_id_is_in_the_configs_algorithm(blob, algorithm):
    found = worker_steps.check_blob(blob, digest_of(blob.read_bytes()), algorithm)
    assert found == (digest_of(TAR, algorithm), len(TAR))


def test_decompression_is_bounded(blob, monkeypatch):
    monkeypatch.setattr(worker_steps, "MAX_LAYER_BYTES", 1_000_000)
    with pytest.raises(ValueError, match="unpacks to over 1,000,000 bytes"):
        worker_steps.check_blob(blob, digest_of(blob.read_bytes()), "sha256")
