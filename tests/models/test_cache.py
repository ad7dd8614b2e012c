import os
import subprocess
import sys
import threading
import time

import pytest

from models.cache import entries, locks
from models.cache.entries import ensure_entry, record_failure
from models.errors import ModelError
from models.filesystem import create_lock
from tests.support.corruption import CORRUPTIONS

CONTENT = bytes(range(256)) * 4000


@pytest.fixture(autouse=True)
def graphs_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path))
    monkeypatch.setattr(locks, "_HEARTBEAT_INTERVAL_S", 0.02)
    return tmp_path / "graphs"


def make_key(index):
    return f"{index:032x}"


def write_weights(directory):
    (directory / "weights.bin").write_bytes(CONTENT)


def fail_test(_):
    pytest.fail("the entry was built again")


def ensure_weights(index=0, build=write_weights):
    return ensure_entry(make_key(index), "the weights", build).get_path("weights.bin")


def unpin_entry(path):
    locks._pinned_entries.pop(path.parent).close()


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.parametrize("name", ["weights.bin", "manifest.json"])
def test_corrupt_entry_is_rebuilt_once(corrupt, name, caplog):
    corrupt(ensure_weights().with_name(name))
    assert ensure_weights().read_bytes() == CONTENT
    assert "is corrupt" in caplog.text
    ensure_weights(build=fail_test)


def test_interrupted_build_leaves_no_entry(graphs_directory):
    def write_and_interrupt(directory):
        write_weights(directory)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_weights(build=write_and_interrupt)
    assert not list(graphs_directory.rglob("weights.bin"))
    assert ensure_weights().read_bytes() == CONTENT


def test_failure_is_logged_and_retried_by_later_commands(monkeypatch, caplog):
    def record_disk_error(directory):
        write_weights(directory)
        record_failure(directory, "the disk is full")

    for _ in range(entries._MAX_IMMEDIATE_ATTEMPTS):
        monkeypatch.setattr(entries, "_PROCESS_START", time.time())
        assert ensure_weights(build=record_disk_error) is None
        assert ensure_weights(build=fail_test) is None
    assert caplog.text.count("the disk is full") == 1 and make_key(0) in caplog.text
    monkeypatch.setattr(entries, "_PROCESS_START", time.time())
    assert ensure_weights(build=fail_test) is None
    monkeypatch.setattr(entries, "_RETRY_INTERVAL_S", 0)
    assert ensure_weights().read_bytes() == CONTENT


def test_workers_do_not_retry_failure(monkeypatch):
    ensure_weights(build=lambda directory: record_failure(directory, "unsupported operator"))
    monkeypatch.setattr(entries, "_PROCESS_START", time.time())
    monkeypatch.setattr(entries.multiprocessing, "parent_process", object)
    assert ensure_weights(build=fail_test) is None


def test_wait_for_hung_builder_is_logged_and_bounded(graphs_directory, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_HEARTBEAT_TIMEOUT_S", 0.1)
    caplog.set_level("INFO", "models.cache.locks")
    first, second, third = (graphs_directory / make_key(0) / name for name in locks.BUILD_LOCKS)
    with create_lock(first), create_lock(second):
        with create_lock(third), pytest.raises(ModelError, match="other processes hang"):
            ensure_weights(build=fail_test)
        assert ensure_weights().read_bytes() == CONTENT
    assert "Waiting for another process" in caplog.text and "continuing without" in caplog.text


@pytest.mark.parametrize("is_too_slow", [False, True])
def test_builder_with_heartbeat_is_awaited_until_timeout(monkeypatch, is_too_slow):
    monkeypatch.setattr(locks, "_HEARTBEAT_TIMEOUT_S", 1)
    monkeypatch.setattr(locks, "_BUILD_TIMEOUT_S", 0.1 if is_too_slow else 60)
    started, finished = threading.Event(), threading.Event()

    def build_slowly(directory):
        started.set()
        finished.wait(60 if is_too_slow else 2)
        (directory / "weights.bin").write_bytes(b"slow")

    (thread := threading.Thread(target=ensure_weights, args=(0, build_slowly))).start()
    started.wait()
    path = ensure_weights()
    finished.set()
    thread.join()
    assert path.read_bytes() == (CONTENT if is_too_slow else b"slow")


def test_least_recently_used_entries_are_evicted(graphs_directory, monkeypatch):
    monkeypatch.setenv("SLIDEMAPS_CACHE_GB", str(2.5 * len(CONTENT) / 1e9))
    for seconds, index in enumerate([0, 1, 0, 2]):
        unpin_entry(path := ensure_weights(index))
        os.utime(path.with_name(locks.USE_LOCK), (seconds, seconds))
    assert sorted(path.name for path in graphs_directory.iterdir()) == [make_key(0), make_key(2)]


def test_eviction_spares_user_files(graphs_directory, monkeypatch):
    unpin_entry(path := ensure_weights())
    (graphs_directory / "models").mkdir()
    user_files = [
        path.with_name("notes.txt"),
        graphs_directory / f"{make_key(7)}.onnx",
        graphs_directory / "models" / "use.lock",
    ]
    for user_file in user_files:
        user_file.write_text("mine")
    monkeypatch.setenv("SLIDEMAPS_CACHE_GB", "0")
    assert ensure_weights(1).exists() and all(user_file.exists() for user_file in user_files)


USER_SCRIPT = """
import pathlib, sys
from models.cache.locks import pin_entry
pin_entry(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


def test_entry_is_evicted_only_after_its_user_exits(monkeypatch):
    monkeypatch.setenv("SLIDEMAPS_CACHE_GB", "0")
    unpin_entry(path := ensure_weights())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", USER_SCRIPT, path.parent], **pipes) as user:
        user.stdout.readline()
        ensure_weights(1)
        assert path.exists()
        user.kill()
    ensure_weights(2)
    assert not path.parent.exists()


@pytest.mark.parametrize("value", ["5GB", "-1", "nan"])
def test_invalid_size_limit_is_rejected(monkeypatch, value):
    monkeypatch.setenv("SLIDEMAPS_CACHE_GB", value)
    with pytest.raises(ModelError, match="SLIDEMAPS_CACHE_GB"):
        ensure_weights(build=fail_test)
