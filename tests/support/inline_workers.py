"""Run the tasks of `run` in the calling thread, so that a test can act between any two steps."""

import contextlib
import os
import shutil
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from slidemaps.cluster.dispatcher import Workers
from slidemaps.pipeline import runner


class InlineWorkers(Workers):
    def __init__(self):
        self.task_names, self.before_task = [], lambda name: None

    def install(self, monkeypatch):
        monkeypatch.setattr(runner, "DaskWorkers", lambda *arguments: self)
        return self

    def submit(self, call, name):
        self.task_names.append(name)
        self.before_task(name)
        future = Future()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future

    def get_capacity(self):
        return 1

    def get_killed_worker(self, error):
        return None

    def close(self):
        pass


class Killed(BaseException):
    pass


@contextlib.contextmanager
def kill_before_rename(directory, pattern):
    """Leave `directory` as SIGKILL would, just before a rename to a path that matches `pattern`.

    The command unwinds with an exception, and the effects of its cleanup are then undone.
    """
    snapshot = directory.with_name("snapshot")

    def wrap_rename(rename):
        def rename_or_kill(source, target, **options):
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and Path(target).match(pattern) and not snapshot.exists():
                shutil.copytree(directory, snapshot)
                raise Killed
            return rename(source, target, **options)

        return rename_or_kill

    with contextlib.suppress(Killed), pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, wrap_rename(getattr(os, name)))
        yield
    if snapshot.exists():
        shutil.rmtree(directory)
        snapshot.rename(directory)
