import errno
import fcntl
import os
import subprocess
import sys

import pytest
from filelock import Timeout

from explain.runtime.graph_cache import ensure_graphs
from models.errors import ModelError
from models.filesystem import create_lock
from tests.support import bundles

HOLDER = """
import pathlib, sys
from models.filesystem import create_lock
with create_lock(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_flock(request, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)


def test_lock_is_released_when_holder_dies(tmp_path):
    path = tmp_path / "new" / "a.lock"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, path], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(Timeout):
            create_lock(path).acquire(blocking=False)
        holder.kill()
    lock = create_lock(path)
    with lock.acquire(blocking=False):
        assert lock.is_locked
    assert not lock.is_locked


def test_unsupported_flock_error_names_directory(no_flock, tmp_path):
    with pytest.raises(ModelError, match=r"has no file locks.*another file system") as error:
        create_lock(tmp_path / "a.lock").acquire(blocking=False)
    assert str(tmp_path) in str(error.value)
    with pytest.raises(ModelError, match="has no file locks"), create_lock(tmp_path / "a.lock"):
        pytest.fail("the lock was given")


def test_unsupported_flock_error_names_cache_variable(no_flock, tmp_path, monkeypatch):
    monkeypatch.setenv("SLIDEMAPS_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ModelError, match=r"has no file locks.*SLIDEMAPS_CACHE"):
        ensure_graphs(bundles.save_darkness_pair(tmp_path))
