"""Job scripts and queue commands of each batch system, with fake programs on the PATH."""

import math
import os
import shlex
import subprocess
import sys

import pytest

from slidemaps.cluster.job_queue import SYSTEMS, JobId, JobQueue, QueueError
from slidemaps.cluster.job_script import EXIT_MESSAGE, BatchConfig, build_job_script, resolve_memory
from slidemaps.errors import UsageError

SPECIAL_CHARACTER_NAME = "results (v2) 'é' \"50%j\" $HOME `touch escaped`;#"


def build_script(directory, system, weights_bytes=60e6, **settings):
    files = (directory / "key.pem", directory / "certificate.pem", directory / "job1.log")
    config = resolve_memory(BatchConfig(**settings), weights_bytes)
    return build_job_script(system, config, "slidemaps", "tls://127.0.0.1:1", *files)


def parse_directives(script):
    lines = script.splitlines()[1:]
    return [line.partition(" ")[2] for line in lines if line.startswith("#")]


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("system", "expected"),
    {
        "slurm": ["-p short", "-A lab", "-t 01:30:00", "--cpus-per-task=4", "--mem=8G"],
        "pbs": ["-q short", "-A lab", "-l walltime=01:30:00", "-l select=1:ncpus=4:mem=7630MB"],
        "lsf": ["-q short", '-P "lab"', "-W 01:30", "-n 4", '-R "span[hosts=1]"', "-M 8000000"],
        "sge": ["-q short", "-P lab", "-l h_rt=01:30:00", "-pe smp 4", "-l mem_free=2000M"],
    }.items(),
)
def test_script_requests_cores_memory_and_time(tmp_path, system, expected):
    script = build_script(tmp_path, system, queue="short", account="lab", walltime_minutes=90)
    assert set(expected) <= set(parse_directives(script))
    assert all(part in script for part in ("--lifetime 4752s", "--nthreads 1", "--nworkers 4"))


def parse_worker_options(script):
    from distributed.cli.dask_worker import main

    arguments = shlex.split(script.strip().splitlines()[-1])
    start = arguments.index("tls://127.0.0.1:1")
    return main.make_parser(main.context_class(main)).parse_args(arguments[start:])[0]


def test_gpu_job_runs_two_thread_reader_per_core(tmp_path):
    options = parse_worker_options(build_script(tmp_path, "slurm", gpus=True))
    assert (options["n_workers"], options["nthreads"]) == ("4", "2")


@pytest.mark.parametrize(
    ("settings", "memory_gb", "is_too_low"),
    [({}, 60, False), ({"gpus": True}, 24, False), ({"memory_gb": 16}, 16, True)],
)
def test_job_memory_follows_model_size(tmp_path, caplog, settings, memory_gb, is_too_low):
    script = build_script(tmp_path, "sge", weights_bytes=4.5e9, **settings)
    assert f"-l mem_free={250 * memory_gb}M" in parse_directives(script)
    assert float(parse_worker_options(script)["memory_limit"].removesuffix("GB")) == memory_gb
    assert ("may need 60 GB" in caplog.text) == is_too_low


@pytest.mark.parametrize("system", SYSTEMS)
def test_script_exports_cache_variables(tmp_path, monkeypatch, system):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(write_program(tmp_path / "python", "env")))
    variables = {
        "SLIDEMAPS_CACHE": SPECIAL_CHARACTER_NAME, "HF_HOME": "~/hub", "HF_HUB_OFFLINE": "1",
        "SLIDEMAPS_THREADS": "2", "HF_TOKEN": "secret", "HOME": str(tmp_path),
    }  # fmt: skip
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    script = build_script(tmp_path, system, prologue=["export SLIDEMAPS_THREADS=3"])
    subprocess.run(["bash"], input=script.encode(), env={"PATH": os.environ["PATH"]}, check=True)
    logged = (tmp_path / "job1.log").read_text().splitlines()
    expected = {
        f"SLIDEMAPS_CACHE={tmp_path / SPECIAL_CHARACTER_NAME}", f"HF_HOME={tmp_path}/hub",
        "HF_HUB_OFFLINE=1", "SLIDEMAPS_THREADS=3",
    }  # fmt: skip
    assert expected <= set(logged) and "secret" not in script and logged[-1] == EXIT_MESSAGE


def test_resource_spec_overrides_default_resources(tmp_path):
    site_settings = {"resource_spec": "h_vmem=9G", "directives": ["-pe openmp 4"]}
    script = build_script(tmp_path, "sge", **site_settings)
    assert {"-l h_vmem=9G", "-pe openmp 4"} <= set(parse_directives(script))
    assert "smp" not in script and "mem_free" not in script
    with pytest.raises(UsageError, match="resource_spec is for pbs and sge"):
        build_script(tmp_path, "slurm", **site_settings)


@pytest.mark.parametrize("system", SYSTEMS)
def test_script_quotes_special_paths(tmp_path, monkeypatch, system):
    (directory := tmp_path / SPECIAL_CHARACTER_NAME).mkdir()
    python = write_program(directory / "python", 'printf "%s\\n" "$@"')
    monkeypatch.setattr(sys, "executable", str(python))
    script = build_script(directory, system, prologue=["echo from the prologue >&2"])
    subprocess.run(["bash"], input=script.encode(), cwd=tmp_path, check=True)
    logged = (directory / "job1.log").read_text().splitlines()
    assert logged[0] == "from the prologue"
    assert logged[logged.index("--tls-key") + 1] == str(directory / "key.pem")
    assert list(tmp_path.iterdir()) == [directory]
    assert not any("results" in line for line in parse_directives(script))


JOB_IDS = [JobId(number, number) for number in ("16", "17", "18")]
COMMAND_OUTPUTS = {
    "slurm": ("Submitted batch job 17", "17\n18"),
    "pbs": (
        "17.head.example",
        "head:\nJob ID Username Queue Jobname SessID NDS TSK Memory Time S Time\n"
        "16.head ann short slidemaps 41 1 4 8gb 01:00 C 00:10\n"
        "17.head ann short slidemaps 42 1 4 8gb 01:00 R 00:01\n"
        "18.head ann short slidemaps -- 1 4 8gb 01:00 Q   -- ",
    ),
    "lsf": (
        "Job <17> is submitted to queue <short>.",
        "JOBID USER STAT QUEUE\n17 ann RUN short\n                 2*node9\n18 ann PEND short",
    ),
    "sge": (
        'Your job 17 ("slidemaps") has been submitted',
        "job-ID prior name user state submit/start at queue slots\n-----\n"
        "   16 0.5 slidemaps ann Eqw 01/02/2020 10:00:00  4\n"
        "   17 0.5 slidemaps ann r   01/02/2020 10:00:00 all.q@node9 4\n"
        "   18 0.0 slidemaps ann qw  01/02/2020 10:00:00  4",
    ),
}


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


@pytest.mark.parametrize("system", SYSTEMS)
def test_queue_parses_command_output(programs, system):
    (submitted, listing), commands = COMMAND_OUTPUTS[system], SYSTEMS[system]
    save_script_command = f"cat $1 > {programs}/received"
    write_program(
        programs / commands.submit, f"{save_script_command}; echo 90% of quota; echo '{submitted}'"
    )
    write_program(programs / commands.list_command.split()[0], f"echo '{listing}'")
    assert JobQueue(system).submit("the script").number == "17"
    assert (programs / "received").read_text() == "the script"
    assert JobQueue(system).select_active_jobs(JOB_IDS) == set(JOB_IDS[1:])


def test_failed_listing_raises_instead_of_returning_empty(programs):
    write_program(programs / "bjobs", "echo No unfinished job found >&2; exit 255")
    assert JobQueue("lsf").select_active_jobs(JOB_IDS) == set()
    write_program(programs / "bjobs", "echo LSF is down >&2; exit 255")
    with pytest.raises(QueueError, match="LSF is down"):
        JobQueue("lsf").select_active_jobs(JOB_IDS)


def record_calls(programs, *names):
    for name in names:
        write_program(programs / name, f'echo {name} "$@" $SCANCEL_STATE >> {programs}/calls')
    return programs / "calls"


@pytest.mark.parametrize(
    ("system", "reply", "script", "list_suffix", "cancel_call"),
    [
        ("slurm", "Submitted batch job 17 on cluster gpu-2", "", "-M gpu-2", "scancel 17 -M gpu-2"),
        ("slurm", "17;gpu-2", "#SBATCH --parsable", "-M gpu-2", "scancel 17 -M gpu-2"),
        ("pbs", "17.far", "#PBS -q long@far.example", "@far.example", "qdel 17.far@far.example"),
    ],
)
def test_commands_address_cluster_of_job(
    programs, monkeypatch, system, reply, script, list_suffix, cancel_call
):
    monkeypatch.setenv("SCANCEL_STATE", "RUNNING")
    write_program(programs / SYSTEMS[system].submit, f"echo '{reply}'")
    calls = record_calls(programs, "squeue", "qstat", "scancel", "qdel")
    queue = JobQueue(system)
    queue.select_active_jobs([job_id := queue.submit(script)])
    queue.cancel([job_id])
    queue.cancel_unconfirmed_jobs()
    list_call, actual_cancel_call = calls.read_text().splitlines()
    assert list_call.endswith(list_suffix) and actual_cancel_call == cancel_call


@pytest.mark.parametrize("directive", ["-M a,b", "-Ma,b", "--clusters=a,b", "-n 1 --cluster a,b"])
def test_job_without_reply_is_cancelled_by_name(programs, directive):
    write_program(programs / "sbatch", "echo Socket timed out on send/recv operation >&2; exit 1")
    calls, queue = record_calls(programs, "scancel"), JobQueue("slurm")
    with pytest.raises(QueueError, match="timed out"):
        queue.submit(f"#SBATCH {directive}")
    queue.cancel_unconfirmed_jobs()
    assert calls.read_text().endswith(f"--name {queue.job_name} -M a,b\n")


@pytest.mark.parametrize(("listing", "is_reported"), [("17", True), ("", False)])
def test_failed_cancellation_is_reported_if_job_remains(programs, caplog, listing, is_reported):
    write_program(programs / "scancel", "exit 1")
    write_program(programs / "squeue", f"echo {listing}")
    JobQueue("slurm").cancel([JobId("17", "17")])
    assert ("run `scancel 17`" in caplog.text) == is_reported


@pytest.mark.parametrize(
    ("system", "output", "text", "is_unsatisfiable"),
    [
        ("slurm", "CLUSTER: far\nPartitionTimeLimit in partition a", "PartitionTimeLimit", True),
        ("slurm", "QOSMaxWallDurationPerJobLimit in partition a", "QOSMaxWall", True),
        ("slurm", "AssocMaxMemPerJob in partition a", "AssocMaxMemPerJob", True),
        ("slurm", "PartitionTimeLimit in partition a,b", "PartitionTimeLimit", False),
        ("slurm", "QOSMaxJobsPerUserLimit in partition a", "QOSMaxJobs", False),
        ("pbs", "Job Id: 17\n    comment = Can Never Run: Insuff\n\ticient", "Insufficient", True),
        ("pbs", "Job Id: 17.a\n    comment = Not Running: Queue not started", "Queue not", False),
        ("lsf", "JOBID USER STAT\n17 ann PEND short\n Job slot limit reached;", "Job slot", False),
        ("sge", "Job 17 (-l h_rt=9) cannot run\nverification: no suitable queues", "h_rt", False),
    ],
)  # fmt: skip
def test_pending_reason_is_parsed(programs, system, output, text, is_unsatisfiable):
    write_program(programs / SYSTEMS[system].reason_command.split()[0], f"echo '{output}'")
    reason = JobQueue(system).get_pending_reason(JOB_IDS[1])
    assert text in reason.text and math.isfinite(reason.timeout_s) == is_unsatisfiable
