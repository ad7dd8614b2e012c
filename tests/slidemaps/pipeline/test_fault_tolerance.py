"""Fault injection into the CLI and its local workers. benchmarks/faults.py runs more cases."""

import os
import resource

import psutil
import pytest

import slidemaps
from tests.support import fault_injection, slides
from tests.support.outputs import build_model_options, hash_outputs, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return fault_injection.write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def expected_hashes(cohort, model_pair, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("undisturbed")
    assert slidemaps.run(cohort, output_directory, model=model_pair, workers=1).all_done
    return hash_outputs(output_directory)


def test_one_worker_matches_external_scheduler(run, cohort, expected_hashes, tmp_path):
    assert run(cohort, tmp_path).all_done and hash_outputs(tmp_path) == expected_hashes


@pytest.mark.parametrize(
    ("fault", "blocks", "exit_status"),
    [
        ("kill run", 5, -9),
        ("kill main", 2, -9),
        ("kill worker", 3, 0),
        ("ctrl-c", 2, 130),
        ("sigterm", 4, 130),
    ],
)
def test_interrupted_run_resumes_without_loss(
    cohort, model_pair, expected_hashes, tmp_path, fault, blocks, exit_status
):
    process = fault_injection.start_run(cohort, tmp_path, model_pair)
    fault_injection.wait_for_blocks(process, tmp_path, blocks)
    workers, finished_blocks = (
        fault_injection.get_workers(process),
        fault_injection.get_finished_blocks(tmp_path),
    )
    assert len(workers) == 2 and fault_injection.inject_fault(process, fault)
    status, stderr = fault_injection.wait_for_exit(process)
    assert status == exit_status and "Traceback" not in stderr, stderr
    psutil.wait_procs(workers, timeout=1)
    assert all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers)
    if status:
        assert "interrupted" in slidemaps.status(tmp_path).status.tolist()
        assert not (tmp_path / "a-large.svs").exists()
        assert (
            fault_injection.wait_for_exit(fault_injection.start_run(cohort, tmp_path, model_pair))[
                0
            ]
            == 0
        )
    assert hash_outputs(tmp_path) == expected_hashes
    assert len(finished_blocks - fault_injection.get_finished_blocks(tmp_path)) <= (
        fault == "kill worker"
    )


def test_concurrent_runs_agree_and_listen_on_loopback(
    cohort, model_pair, expected_hashes, tmp_path
):
    runs = [fault_injection.start_run(cohort, tmp_path, model_pair) for _ in range(2)]
    fault_injection.wait_for_blocks(runs[0], tmp_path, 2)
    processes = [
        p for run in runs for p in (psutil.Process(run.pid), *fault_injection.get_workers(run))
    ]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    finished_blocks = fault_injection.get_finished_blocks(tmp_path)
    assert [fault_injection.wait_for_exit(process)[0] for process in runs] == [0, 0]
    assert hash_outputs(
        tmp_path
    ) == expected_hashes and finished_blocks <= fault_injection.get_finished_blocks(tmp_path)
    assert listening == {"127.0.0.1"}


def test_write_failure_leaves_no_partial_result(cohort, model_pair, expected_hashes, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    status, stderr = fault_injection.wait_for_exit(
        fault_injection.start_run(cohort, tmp_path, model_pair, preexec_fn=limit_file_size)
    )
    assert status == 1 and "File too large" in stderr and "Traceback" not in stderr
    assert set(slidemaps.status(tmp_path).status) == {"failed"}
    assert (
        fault_injection.wait_for_exit(fault_injection.start_run(cohort, tmp_path, model_pair))[0]
        == 0
    )
    assert hash_outputs(tmp_path) == expected_hashes


FAULTY_READER_SCRIPT = """
import ctypes, os, sys

def inject_fault(event, arguments):
    is_worker = any(word in " ".join(sys.orig_argv) for word in ("popen_loky", "forkserver"))
    if event == "open" and is_worker:
        if str(arguments[0]).endswith("crash.svs"):
            os.kill(os.getpid(), 9)
        if str(arguments[0]).endswith("hang.svs"):
            ctypes.PyDLL(None).sleep(600)  # holds the GIL

sys.addaudithook(inject_fault)
"""


@pytest.mark.parametrize(("name", "limit"), [("crash", 600), ("hang", 10)])
def test_worker_crash_or_hang_fails_only_that_slide(model_pair, tmp_path, name, limit):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_READER_SCRIPT)
    for stem in ("a", name, "z"):
        slides.write_svs_slide(tmp_path / f"in/{stem}.svs")
    options = [tmp_path / "in", *build_model_options(model_pair)]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = run_cli(
        "run", *options, "-o", tmp_path / "out", "--task-timeout", limit, env=environment
    )
    assert process.returncode == 1 and f"{name}.svs: it crashed its worker" in process.stderr
    assert slidemaps.status(tmp_path / "out").status.tolist() == ["done", "failed", "done"]
    if name == "crash":
        info_output = run_cli("info", *options, env=environment).stdout
        assert info_output.count("crashed or hung its reader") == 1
        assert info_output.count("mm² of tissue") == 2
