"""A one-node SLURM cluster on loopback, from Debian's packages. It needs root."""

import contextlib
import os
import socket
import subprocess
import time

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthInfo=socket={directory}/munge.socket
SlurmUser=root
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=localhost Default=YES State=UP
PartitionName=short Nodes=localhost MaxTime=10 State=UP
PartitionName=closed Nodes=localhost State=DOWN
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


@contextlib.contextmanager
def start_slurm(directory):
    """Start the cluster, and yield the environment in which `sbatch` connects to it."""
    settings = CONFIGURATION.format(directory=directory, ports=[find_free_port(), find_free_port()])
    (directory / "slurm.conf").write_text(settings)
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)
    environment = os.environ | {"SLURM_CONF": str(directory / "slurm.conf")}
    daemons = []

    def start_daemon(*arguments):
        with (directory / f"{arguments[0]}.log").open("w") as log:
            daemons.append(subprocess.Popen(arguments, env=environment, stdout=log, stderr=log))

    def run_command(*arguments):
        return subprocess.run(arguments, env=environment, capture_output=True, text=True).stdout

    try:
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start_daemon(
            "munged",
            "-Ff",
            *(f"--{option}={directory}/munge.{suffix}" for option, suffix in files.items()),
        )
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: run_command("sinfo", "-h", "-o", "%t").strip() == "idle")
        yield environment
    finally:
        run_command("scancel", "--partition", "main")
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
