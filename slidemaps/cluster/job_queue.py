"""Submit, list and cancel jobs on a batch system, and query why a job is pending."""

import contextlib
import getpass
import logging
import math
import os
import re
import secrets
import shlex
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

from wsi.errors import SlideError

log = logging.getLogger(__name__)

_COMMAND_TIMEOUT_S = 120
_LSF_HAS_NO_JOBS = "No unfinished job found"
_MAX_REASON_LENGTH = 300


class BatchSystem(NamedTuple):
    cluster_class: str  # in dask-jobqueue
    account_option: str  # what that class calls an account
    submit: str
    cancel: str
    list_command: str  # followed by the user's name
    job_id_pattern: str  # captures the number of each queued or running job
    reason_command: str  # followed by a job's ID
    reason_pattern: str  # captures why the job is pending
    unsatisfiable_pattern: str | None = None  # matches the reasons that waiting cannot resolve
    unsatisfiable_timeout_s: float = 0
    cancel_by_name: str | None = None


SYSTEMS = {
    "slurm": BatchSystem(
        cluster_class="SLURMCluster",
        account_option="account",
        submit="sbatch",
        cancel="scancel",
        list_command="squeue -h -a -o %i -u",
        job_id_pattern=r"^(\d+)",
        reason_command="squeue -h -t PENDING -o '%r in partition %P' -j",
        reason_pattern=r"^(?!None )(.* in partition .*)",
        # A job that lists several partitions may show the reason of one and start in another.
        unsatisfiable_pattern=(
            r"(PartitionTimeLimit|PartitionConfig|MaxMemPerLimit|BadConstraints|QOSMin\w+"
            r"|(QOS|Assoc)Max\w+Per(Job|JobLimit|Node)|(QOS|Account)NotAllowed"
            r"|DependencyNeverSatisfied) in partition [^,]+$"
        ),
        cancel_by_name="scancel --user {user} --name {name}",
    ),
    "pbs": BatchSystem(
        cluster_class="PBSCluster",
        account_option="account",
        submit="qsub",
        cancel="qdel",
        list_command="qstat -u",
        # The last column but one is the state, and Torque goes on listing a completed job.
        job_id_pattern=r"^(\d+).* [^CF ] +\S+ *$",
        reason_command="qstat -f",
        reason_pattern=r"^ +comment = ((?:Not Running|Can Never Run).*(?:\n\t.*)*)",
        unsatisfiable_pattern="Can Never Run",
        unsatisfiable_timeout_s=1800,  # an autoscaling cluster says so too, until it adds a node
    ),
    "lsf": BatchSystem(
        cluster_class="LSFCluster",
        account_option="project",
        submit="bsub",
        cancel="bkill",
        list_command="bjobs -u",
        job_id_pattern=r"^(\d+)",
        reason_command="bjobs -p",
        reason_pattern=r"^\d+ .* PEND .*((?:\n .*)+)",
        cancel_by_name="bkill -J {name} 0",
    ),
    "sge": BatchSystem(
        cluster_class="SGECluster",
        account_option="project",
        submit="qsub",
        cancel="qdel",
        list_command="qstat -u",
        # The fifth column is the state. A job with an E in it failed to start, and stays listed.
        job_id_pattern=r"^ *(\d+)(?: +\S+){3} +[^E ]+ ",
        # This only validates the job. It also rejects some jobs that can run, so it ends no run.
        reason_command="qalter -w v",
        reason_pattern=r"((?:^.*\n)?verification: no suitable queues)",
        cancel_by_name="qdel {name}",
    ),
}


class QueueError(SlideError):
    """The batch system refused a command, or did not answer."""


class JobId(NamedTuple):
    number: str
    argument: str  # identifies the job to a command; in PBS, it includes the server
    # The options that address another SLURM cluster or PBS server, whose job numbers are its own.
    cluster_options: tuple[str, ...] = ()


class PendingReason(NamedTuple):
    text: str
    timeout_s: float = math.inf  # how long to wait with this reason


class JobQueue:
    def __init__(self, system: str) -> None:
        self._system_name, self._system = system, SYSTEMS[system]
        self.job_name = f"slidemaps-{secrets.token_hex(3)}"[:15]  # the limit in older PBS
        self._unconfirmed_script: str | None = None

    def submit(self, script: str) -> JobId:
        command = self._system.submit
        failure = f"{command} refused the job"
        try:
            with tempfile.NamedTemporaryFile(suffix=".sh") as file:
                file.write(os.fsencode(script))
                file.seek(0)
                # bsub reads directives from its standard input only.
                output = _run_command(
                    [command] if command == "bsub" else [command, file.name], failure, file
                )
            if job_id := self._parse_job_id(output, script):
                return job_id
            raise QueueError(f"{command} printed no job ID: {' '.join(output.split())}")
        except QueueError:
            self._unconfirmed_script = script  # after a timeout, for example, the job may exist
            raise

    def select_active_jobs(self, job_ids: Iterable[JobId]) -> set[JobId]:
        """Return those of `job_ids` that are queued or running."""
        active: set[JobId] = set()
        for options, cluster_jobs in _group_by_cluster(job_ids).items():
            command = [*self._system.list_command.split(), getpass.getuser(), *options]
            try:
                listing = _run_command(command, f"{command[0]} cannot list the jobs")
            except QueueError as error:
                if _LSF_HAS_NO_JOBS not in str(error):
                    raise
            else:
                numbers = re.findall(self._system.job_id_pattern, listing, re.MULTILINE)
                active.update(job_id for job_id in cluster_jobs if job_id.number in numbers)
        return active

    def get_pending_reason(self, job_id: JobId) -> PendingReason | None:
        """Return None if the job is not pending, or the batch system gives no reason."""
        command = [*shlex.split(self._system.reason_command), *self._to_arguments([job_id])]
        try:
            result = _run_process(command)  # qalter gives its reason with a non-zero exit status
        except (OSError, subprocess.TimeoutExpired):
            return None
        match = re.search(self._system.reason_pattern, result.stdout + result.stderr, re.MULTILINE)
        if not match:
            return None
        text = " ".join(match[1].replace("\n\t", "").split())  # PBS wraps lines within words
        pattern = self._system.unsatisfiable_pattern
        is_unsatisfiable = pattern and re.match(pattern, text)
        timeout_s = self._system.unsatisfiable_timeout_s if is_unsatisfiable else math.inf
        return PendingReason(text[:_MAX_REASON_LENGTH], timeout_s)

    def cancel(self, job_ids: Iterable[JobId]) -> None:
        """Cancel the jobs, and warn of any that may remain."""
        for cluster_jobs in _group_by_cluster(job_ids).values():
            command = [self._system.cancel, *self._to_arguments(cluster_jobs)]
            try:
                _run_command(command, f"{command[0]} failed")
            except QueueError as error:
                with contextlib.suppress(QueueError):  # cancelling also fails for an ended job
                    if not self.select_active_jobs(cluster_jobs):
                        continue
                log.warning("%s; if the jobs remain, run `%s`", error, shlex.join(command))

    def cancel_unconfirmed_jobs(self) -> None:
        """If a submission failed, cancel every job with this queue's `job_name`."""
        if self._unconfirmed_script and (template := self._system.cancel_by_name):
            values = {"user": getpass.getuser(), "name": self.job_name}
            command = [word.format(**values) for word in template.split()]
            pattern = r"^#SBATCH(?:.*\s)(?:-M\s*|--clusters?[=\s]+)[\"']?([\w.,-]+)"
            if clusters := re.findall(pattern, self._unconfirmed_script, re.MULTILINE):
                command += ["-M", clusters[-1]]
            with contextlib.suppress(QueueError):  # usually, there is no such job
                _run_command(command, "cannot cancel")

    def _parse_job_id(self, output: str, script: str) -> JobId | None:
        # A site's own notices may come first, and hold numbers too.
        match = re.search(
            r"(?:batch job |Your job |Job <)(\d+)(?: on cluster (\S+))?", output
        ) or re.search(r"^(\d+)(?:;(\S+)|\.\S+)?$", output, re.MULTILINE)
        if not match:
            return None
        number, cluster = match.groups()
        if self._system_name != "pbs":
            return JobId(number, number, ("-M", cluster) if cluster else ())
        servers = re.findall(r"^#PBS.*\s-q\s*[^@\s]*(@\S+)", script, re.MULTILINE)[-1:]
        return JobId(number, "".join([match[0], *servers]), tuple(servers))

    def _to_arguments(self, job_ids: Sequence[JobId]) -> list[str]:
        """Return the arguments that identify jobs of one cluster."""
        options = () if self._system_name == "pbs" else job_ids[0].cluster_options
        return [*(job_id.argument for job_id in job_ids), *options]


def _group_by_cluster(job_ids: Iterable[JobId]) -> dict[tuple[str, ...], list[JobId]]:
    groups = defaultdict(list)
    for job_id in job_ids:
        groups[job_id.cluster_options].append(job_id)
    return groups


def _run_command(command: list[str], failure: str, stdin: IO[bytes] | None = None) -> str:
    try:
        result = _run_process(command, stdin)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise QueueError(f"{failure}: {error}") from error
    if result.returncode:
        raise QueueError(f"{failure}: {' '.join((result.stderr or result.stdout).split())}")
    return result.stdout


def _run_process(
    command: list[str], stdin: IO[bytes] | None = None
) -> subprocess.CompletedProcess[str]:
    # A user's default filters, such as SQUEUE_STATES or SCANCEL_PARTITION, would exclude jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(
        command,
        stdin=stdin or subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        env=environment,
        timeout=_COMMAND_TIMEOUT_S,
        start_new_session=True,  # Ctrl-C must not lose the ID of a job just submitted
        check=False,
    )
