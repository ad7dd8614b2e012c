"""Inject 50 faults at random times, fill the disk, and start concurrent runs. Requires root."""

import random
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

from benchmarks.harness import get_directories, print_table
from tests.support import fault_injection
from tests.support.bundles import save_darkness_pair
from tests.support.outputs import hash_outputs

INJECTION_COUNT = 50
FAULTS = ["kill run", "kill main", "kill worker", "ctrl-c", "sigterm"]


def main() -> None:
    work = get_directories()[1] / "faults"
    shutil.rmtree(work, ignore_errors=True)
    cohort = fault_injection.write_cohort(work / "cohort")
    models = [bundle.directory for bundle in save_darkness_pair(work / "models")]

    def run_to_completion(out: Path) -> dict[str, str]:
        status, stderr = fault_injection.wait_for_exit(
            fault_injection.start_run(cohort, out, models)
        )
        assert status == 0, stderr
        return hash_outputs(out)

    expected, started = run_to_completion(work / "warm"), time.monotonic()
    assert run_to_completion(work / "timed") == expected
    duration_s, rng = time.monotonic() - started, random.Random(0)
    injected, recomputed, tracebacks = Counter(), Counter(), Counter()
    while injected.total() < INJECTION_COUNT:
        fault, out = FAULTS[injected.total() % len(FAULTS)], work / "out"
        shutil.rmtree(out, ignore_errors=True)
        process = fault_injection.start_run(cohort, out, models)
        time.sleep(rng.uniform(0, duration_s))
        done = fault_injection.get_finished_blocks(out)
        was_injected = fault_injection.inject_fault(process, fault)
        _, stderr = fault_injection.wait_for_exit(process, timeout_s=120)
        if was_injected:
            assert run_to_completion(out) == expected, f"{fault} changed the results"
            lost = len(done - fault_injection.get_finished_blocks(out))
            assert lost <= fault_injection.WORKER_COUNT, f"{fault} cost {lost} finished blocks"
            injected[fault] += 1
            recomputed[fault] += lost
            if "Traceback" in stderr:
                tracebacks[fault] += 1
                (work / f"{fault} {injected[fault]}.log").write_text(stderr)

    pair = [fault_injection.start_run(cohort, work / "twice", models) for _ in range(2)]
    assert [fault_injection.wait_for_exit(process)[0] for process in pair] == [0, 0]
    assert hash_outputs(work / "twice") == expected

    (disk := work / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        status, stderr = fault_injection.wait_for_exit(
            fault_injection.start_run(cohort, disk / "out", models)
        )
        assert status == 1 and "No space left" in stderr and "Traceback" not in stderr, stderr
        subprocess.run(["mount", "-o", "remount,size=200m", disk], check=True)
        assert run_to_completion(disk / "out") == expected
    finally:
        subprocess.run(["umount", disk], check=True)

    print_table(
        ["fault", "times", "finished blocks redone", "tracebacks"],
        ([fault, injected[fault], recomputed[fault], tracebacks[fault]] for fault in FAULTS),
    )
    print("\nEvery result equals the undisturbed one, also after a full disk and two runs at once.")


if __name__ == "__main__":
    main()
