import os

import pytest

from slidemaps.results import fingerprint_cache
from slidemaps.results.fingerprint_cache import FingerprintCache
from tests.support.corruption import CORRUPTIONS


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint_cache, "MTIME_RESOLUTION_S", -1)
    return tmp_path / "cache" / "fingerprints"


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corrupt_fingerprint_is_recomputed(tmp_path, cache_directory, corrupt):
    (slide := tmp_path / "a.tiff").write_bytes(b"pixels")
    expected = FingerprintCache(slide).get_fingerprint()
    corrupt(*cache_directory.iterdir())
    assert FingerprintCache(slide).get_fingerprint() == expected
    assert FingerprintCache(slide).load() == expected


def test_oldest_fingerprints_are_evicted(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(fingerprint_cache, "_MAX_ENTRIES", 1)
    monkeypatch.setattr(fingerprint_cache, "_EVICTION_SUFFIX", "")
    cache_directory.mkdir(parents=True)
    for name in ("notes.txt", 64 * "a"):
        (cache_directory / name).touch()
        os.utime(cache_directory / name, (0, 0))
    (slide := tmp_path / "a.tiff").write_bytes(b"pixels")
    assert FingerprintCache(slide).get_fingerprint() == FingerprintCache(slide).load()
    assert (cache_directory / "notes.txt").exists() and len(list(cache_directory.iterdir())) == 2
