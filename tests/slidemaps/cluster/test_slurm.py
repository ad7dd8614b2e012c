"""Against a real SLURM on loopback. `make test-slurm` installs it and runs these."""

import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import slidemaps
from tests.support import slides
from tests.support.outputs import build_command, build_model_options, hash_outputs, run_cli
from tests.support.slurm import start_slurm, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("SLIDEMAPS_TEST_SLURM"), reason="needs SLURM"),
]


@pytest.fixture(scope="module")
def environment(model_pair):
    with tempfile.TemporaryDirectory() as directory, start_slurm(Path(directory)) as variables:
        yield variables


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    for name in ("a.svs", "b.svs", "$(touch escaped); c.svs"):
        slides.write_svs_slide(directory / name)
    return directory


@pytest.fixture(scope="module")
def local_hashes(run, cohort, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("local")
    assert run(cohort, output_directory).all_done
    return hash_outputs(output_directory)


def run_on_slurm(
    settings, cohort, pair, directory, environment, output_directory="out", timeout_s=180
):
    (directory / "cluster.toml").write_text(f'interface = "lo"\nmemory_gb = 4\n{settings}')
    return run_cli(
        "run", cohort, "-o", output_directory, "--cluster", "slurm", "--cluster-config",
        "cluster.toml",
        *build_model_options(pair), cwd=directory, env=environment, timeout=timeout_s,
    )  # fmt: skip


def test_slurm_run_matches_local_run(environment, cohort, local_hashes, model_pair, tmp_path):
    (tmp_path / "models.py").write_text("raise SystemExit('a user file was imported')")
    process = run_on_slurm("cores = 1\nmax_jobs = 2", cohort, model_pair, tmp_path, environment)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    assert hash_outputs(tmp_path / "out") == local_hashes
    logs = "".join(path.read_text() for path in (tmp_path / "out/.slidemaps/logs").iterdir())
    assert "tls://127.0.0.1" in logs and "tcp://" not in logs
    assert not list(tmp_path.rglob("*keys*")) and not (tmp_path / "escaped").exists()
    wait_until(lambda: not subprocess.check_output(["squeue", "-h"], env=environment))


def test_rejected_job_fails_immediately(environment, cohort, model_pair, tmp_path):
    process = run_on_slurm('queue = "nowhere"', cohort, model_pair, tmp_path, environment)
    assert process.returncode == 1 and "sbatch refused the job" in process.stderr
    assert "Traceback" not in process.stderr


def test_wall_time_over_partition_limit_ends_run(environment, cohort, model_pair, tmp_path):
    process = run_on_slurm('queue = "short"\ncores = 1', cohort, model_pair, tmp_path, environment)
    assert process.returncode == 1 and "PartitionTimeLimit in partition short" in process.stderr
    assert not subprocess.check_output(["squeue", "-h"], env=environment)


def test_hangup_cancels_pending_jobs(environment, cohort, model_pair, tmp_path):
    (tmp_path / "cluster.toml").write_text('interface = "lo"\ncores = 1\nqueue = "closed"')
    options = ["--cluster", "slurm", "--cluster-config", "cluster.toml"]
    with subprocess.Popen(
        build_command("run", cohort, "-o", "out", *options, *build_model_options(model_pair)),
        cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:  # fmt: skip
        assert any("is pending: PartitionDown" in line for line in process.stderr)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 130
    assert not subprocess.check_output(["squeue", "-h"], env=environment)


def test_output_directory_allows_special_characters(
    environment, cohort, local_hashes, model_pair, tmp_path
):
    output_directory = "results (v2) 'é' \"50%j\" $HOME `touch escaped`"
    process = run_on_slurm(
        "cores = 2\nmax_jobs = 1", cohort, model_pair, tmp_path, environment, output_directory
    )
    assert process.returncode == 0, process.stderr
    assert hash_outputs(tmp_path / output_directory) == local_hashes
    assert {path.name for path in tmp_path.iterdir()} == {output_directory, "cluster.toml"}
    [log] = (tmp_path / output_directory / ".slidemaps/logs").iterdir()
    assert "Registered to" in log.read_text()


def test_run_fails_if_all_jobs_exit_at_startup(environment, cohort, model_pair, tmp_path):
    settings = 'max_jobs = 1\ncores = 2\nprologue = ["echo no such module", "exit 1"]'
    process = run_on_slurm(settings, cohort, model_pair, tmp_path, environment)
    last_line = process.stderr.splitlines()[-1]
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert str(tmp_path / "out/.slidemaps/logs") in last_line and "no such module" in last_line
    assert len(list(tmp_path.glob("out/.slidemaps/logs/*.log"))) == 3
    assert "failed" not in slidemaps.status(tmp_path / "out").status.tolist()


# Workers load this. The first job to open b.svs is cancelled, and the next holds the slide until
# its time is up. Only a third can finish, however fast or slow the machine is.
JOB_FAULT_SCRIPT = """
import os, pathlib, sys, time

def inject_fault(event, arguments):
    job = os.environ.get("SLURM_JOB_ID")
    if job and event == "open" and str(arguments[0]).endswith("b.svs"):
        markers = pathlib.Path(__file__).with_name("jobs")
        (markers / job).touch()
        previous_jobs = sum(int(path.name) < int(job) for path in markers.iterdir())
        if previous_jobs == 0:
            os.system(f"scancel {job}")
        if previous_jobs < 2:
            time.sleep(600)

sys.addaudithook(inject_fault)
"""


def test_run_survives_cancellation_and_wall_time(
    environment, cohort, local_hashes, model_pair, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(JOB_FAULT_SCRIPT)
    (tmp_path / "jobs").mkdir()
    paths = os.pathsep.join(filter(None, [str(tmp_path), environment.get("PYTHONPATH")]))
    process = run_on_slurm(
        "cores = 2\nmax_jobs = 1\nwalltime_minutes = 1",
        cohort, model_pair, tmp_path, environment | {"PYTHONPATH": paths}, timeout_s=420,
    )  # fmt: skip
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    assert hash_outputs(tmp_path / "out") == local_hashes
    assert len(list((tmp_path / "jobs").iterdir())) >= 3
    wait_until(lambda: not subprocess.check_output(["squeue", "-h"], env=environment))


def test_array_job_matches_local_run(environment, cohort, local_hashes, model_pair, tmp_path):
    line = shlex.join(build_command("run", cohort, "-o", "out", *build_model_options(model_pair)))
    line += " --shard $SLURM_ARRAY_TASK_ID/2"
    subprocess.run(
        ["sbatch", "--wait", "--array=1-2", "--mem=4G", f"--wrap={line}"],
        cwd=tmp_path, env=environment, check=True, timeout=120,
    )  # fmt: skip
    assert hash_outputs(tmp_path / "out") == local_hashes
