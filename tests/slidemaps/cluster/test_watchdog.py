import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, threading, time
from slidemaps.cluster.dispatcher import run_with_timeout

def start_task(*arguments):
    threading.Thread(target=run_with_timeout, args=arguments).start()

sleep_holding_gil = ctypes.PyDLL(None).sleep
"""


@pytest.mark.parametrize(
    ("statements", "exit_status"),
    [
        ("run_with_timeout(0.2, time.sleep, 20)", 1),
        ("run_with_timeout(0.2, sleep_holding_gil, 20)", 1),
        # Another thread's task must neither postpone nor cancel the timeout.
        ("start_task(1, time.sleep, 20); run_with_timeout(60, sleep_holding_gil, 20)", 1),
        ("start_task(1, time.sleep, 20); run_with_timeout(60, time.sleep, 0.1)", 1),
        ("run_with_timeout(1, abs, 0); run_with_timeout(float('inf'), time.sleep, 1.2)", 0),
    ],
)
def test_worker_exits_only_if_task_hangs(statements, exit_status):
    statements = statements.replace("; ", "; time.sleep(0.1); ")
    process = subprocess.run([sys.executable, "-c", SCRIPT + statements], capture_output=True)
    assert (process.returncode, process.stderr) == (exit_status, b"")
