"""A `dask scheduler` and `dask worker` processes, started as a user would start them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from distributed import Client

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# As in local workers: the profiler's hour of samples would inflate memory measurements.
WITHOUT_PROFILER = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
# The default intervals cost each idle process 1.5% of a core, for the whole test session.
LONG_MONITORING_INTERVALS = {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
}


@contextlib.contextmanager
def start_external_cluster(directory, worker_count):
    dask, scheduler_file = Path(sys.executable).with_name("dask"), directory / "scheduler.json"
    commands = [["scheduler", "--port", "0"]]
    commands += [["worker", "--nthreads", "1", "--memory-limit", "0"]] * worker_count
    with (directory / "dask.log").open("w") as log:
        processes = [
            subprocess.Popen(
                [dask, *command, *LOOPBACK_OPTIONS, "--scheduler-file", scheduler_file],
                cwd=directory,
                stderr=log,
                env=os.environ | WITHOUT_PROFILER | LONG_MONITORING_INTERVALS,
                start_new_session=True,
            )
            for command in commands
        ]
    try:
        with Client(
            scheduler_file=str(scheduler_file), set_as_default=False, timeout=120
        ) as client:
            client.wait_for_workers(worker_count, timeout=120)
            address = client.scheduler.address
        yield address
    finally:
        for process in processes:
            os.killpg(process.pid, 9)
            process.wait()
