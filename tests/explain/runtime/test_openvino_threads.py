"""OpenVINO's first inference in a process, started from several threads at once."""

import os
import subprocess
import sys

import pytest

from explain.runtime.graph_cache import HAS_OPENVINO

# Each forked child is a process without a previous inference. Without the initialization in
# openvino_runtime.py, more than half of them deadlock at this switch interval.
PROGRAM = """
import os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from explain.runtime.openvino_runtime import compile_graph, ops, ov, run_inference

def infer_concurrently(thread_count=4):
    pixels = ops.parameter([1, 8], np.uint8)
    network = compile_graph(ov.Model([ops.convert(pixels, np.float32)], [pixels]), threads=2)
    barrier = threading.Barrier(thread_count)

    def infer(value):
        barrier.wait()
        return run_inference(network, np.full((1, 8), value, np.uint8))[0].mean()

    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(infer, range(thread_count)))

for start in range(int(sys.argv[1])):
    if not (pid := os.fork()):
        signal.alarm(30)
        os._exit(infer_concurrently() != [0, 1, 2, 3])
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        sys.exit(f"start {start} ended with status {status}")
"""


@pytest.mark.skipif(not (HAS_OPENVINO and hasattr(os, "fork")), reason="needs OpenVINO and fork")
def test_concurrent_first_inference_does_not_deadlock():
    process = subprocess.run([sys.executable, "-c", PROGRAM, "12"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
