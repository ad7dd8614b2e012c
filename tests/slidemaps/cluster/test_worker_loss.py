"""Loss of workers: permanent, planned, or caused by the end of a batch job."""

import os
import signal
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from distributed import KilledWorker

import slidemaps
from slidemaps.cluster import local_cluster
from slidemaps.cluster import workers as clusters
from slidemaps.cluster.dispatcher import Dispatcher, Task
from tests.support import slides
from tests.support.clusters import start_external_cluster
from wsi.errors import SlideError

pytestmark = pytest.mark.slow

# The worker exits on opening a.svs, and every later worker exits at startup.
WORKER_CRASH_SCRIPT = """
import os, pathlib, sys

if any(word in " ".join(sys.orig_argv) for word in ("popen_loky", "forkserver")):
    marker = pathlib.Path(__file__).with_name("died")
    if marker.exists():
        os._exit(1)

    def exit_on_open(event, arguments):
        if event == "open" and str(arguments[0]).endswith("a.svs"):
            marker.touch()
            os._exit(1)

    sys.addaudithook(exit_on_open)
"""


@pytest.mark.parametrize(
    ("dies_at_once", "cause"), [(False, "none could be restarted"), (True, "cannot start")]
)
def test_run_fails_if_local_workers_cannot_restart(
    model_pair, tmp_path, monkeypatch, dies_at_once, cause
):
    (tmp_path / "sitecustomize.py").write_text(WORKER_CRASH_SCRIPT)
    if dies_at_once:
        (tmp_path / "died").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(clusters, "_LOCAL_WORKERS_TIMEOUT_S", 3)
    with pytest.raises(SlideError, match=cause):
        slidemaps.run(
            slides.write_svs_slide(tmp_path / "a.svs"),
            tmp_path / "out",
            model=model_pair,
            workers=1,
        )
    assert "failed" not in slidemaps.status(tmp_path / "out").status.tolist()


def test_run_fails_if_scheduler_loses_all_workers(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(clusters, "_NO_WORKERS_WARNING_S", 0)
    monkeypatch.setattr(clusters, "_REMOTE_WORKERS_TIMEOUT_S", 5)
    with start_external_cluster(tmp_path, worker_count=1) as address:
        workers = clusters.DaskWorkers(clusters.ClusterOptions(scheduler=address), None, tmp_path)

        def generate_steps():
            yield [Task(os.killpg, (0, signal.SIGKILL))]  # the worker, and its nanny

        with pytest.raises(SlideError, match="has lost all its workers"):
            Dispatcher(workers, 60).run([generate_steps()])
    assert "waiting 5 s for new ones" in caplog.text


class CrashingWorkers(clusters.DaskWorkers):
    """A cluster whose first `deaths` tasks raise `KilledWorker`."""

    def __init__(self, deaths, job_ended):
        self.deaths = deaths
        self.has_job_ended = lambda name: job_ended
        self.get_capacity = lambda: 2

    def submit(self, call, name):
        future = Future()
        self.deaths -= 1
        if self.deaths >= 0:
            future.set_exception(KilledWorker(name, SimpleNamespace(name="job1-0"), 1))
        else:
            future.set_result(call())
        return future


def run_single_task(workers):
    results = []

    def generate_steps():
        results.extend((yield [Task(abs, (-1,))]))

    Dispatcher(workers, 60).run([generate_steps()])
    return [result.value for result in results]


def test_job_termination_is_not_a_slide_crash():
    assert run_single_task(CrashingWorkers(2, job_ended=True)) == [1]
    with pytest.raises(SlideError, match="crashed its worker"):
        run_single_task(CrashingWorkers(2, job_ended=False))
    with pytest.raises(SlideError, match="one batch job after another ended"):
        run_single_task(CrashingWorkers(3, job_ended=True))


def test_worker_count_is_limited_by_model_memory(monkeypatch):
    monkeypatch.setattr(local_cluster, "count_cpus", lambda: 16)
    monkeypatch.setattr(local_cluster, "MEMORY_LIMIT", 32 * 10**9)
    assert len(local_cluster.plan_cpu_workers(None, weights_bytes=20 * 10**6)) == 16
    assert len(local_cluster.plan_cpu_workers(None, weights_bytes=4_500 * 10**6)) == 3
    assert len(local_cluster.plan_cpu_workers(8, weights_bytes=4_500 * 10**6)) == 8
