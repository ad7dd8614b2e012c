"""Read the cluster configuration, and build job scripts with dask-jobqueue."""

import logging
import math
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from models.errors import format_validation_error, require_extra
from slidemaps.cluster.job_queue import SYSTEMS
from slidemaps.cluster.local_cluster import estimate_worker_bytes
from slidemaps.cluster.preload import THREADS_PER_READER, THREADS_VARIABLE
from slidemaps.errors import UsageError

log = logging.getLogger(__name__)

EXIT_MESSAGE = "The job script has exited."  # the last line of a job's log

_LIFETIME_FRACTION = 0.88
_MIN_GB_PER_CORE = 2
_COMPILE_WEIGHT_COPIES = 4  # in addition to those of the worker that compiles
# Each system has its own rules for spaces, quotes, $, % and colons in a directive.
_SAFE_DIRECTIVE_PATTERN = re.compile(r"[A-Za-z0-9_./-]+")
# PBS and SGE give a job none of the submitter's environment. A script is readable by
# administrators, so credentials such as HF_TOKEN are not listed.
_PATH_VARIABLES = (
    "SLIDEMAPS_CACHE", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME",
)  # fmt: skip
_VALUE_VARIABLES = ("SLIDEMAPS_CACHE_GB", THREADS_VARIABLE, "HF_HUB_OFFLINE")


class BatchConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cores: int = Field(default=4, ge=1)
    memory_gb: float | None = Field(default=None, gt=0)  # None: see `resolve_memory`
    gpus: bool = False
    walltime_minutes: int = Field(default=60, ge=1)
    max_jobs: int = Field(default=10, ge=1)
    queue: str | None = None
    account: str | None = None
    interface: str | None = None
    resource_spec: str | None = None
    directives: list[str] = []
    prologue: list[str] = []

    @property
    def threads_per_worker(self) -> int:
        """A job has a worker for each core."""
        return THREADS_PER_READER if self.gpus else 1


def read_config(path: Path | None) -> BatchConfig:
    try:
        return BatchConfig.model_validate(
            tomllib.loads(path.read_text("utf-8-sig")) if path else {}
        )
    except ValueError as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise UsageError(f"{path} is not a valid cluster configuration: {cause}") from error


def resolve_memory(config: BatchConfig, weights_bytes: int) -> BatchConfig:
    """Return `config` with `memory_gb` set to fit the models, unless the user has set it."""
    # With a GPU, only its server process holds the weights. On a CPU, each worker does.
    worker_bytes = estimate_worker_bytes(0 if config.gpus else weights_bytes)
    required_bytes = config.cores * worker_bytes + _COMPILE_WEIGHT_COPIES * weights_bytes
    required_gb = math.ceil(required_bytes / 1e9)
    min_gb = _MIN_GB_PER_CORE * config.cores
    if config.memory_gb and required_gb > max(config.memory_gb, min_gb):
        log.warning(
            "memory_gb is %g, but %d workers with these models may need %d GB; if jobs run out of "
            "memory, raise memory_gb or lower cores in --cluster-config",
            config.memory_gb,
            config.cores,
            required_gb,
        )
    return config.model_copy(update={"memory_gb": config.memory_gb or max(min_gb, required_gb)})


def build_job_script(
    system: str,
    config: BatchConfig,
    job_name: str,
    scheduler: str,
    key: Path,
    certificate: Path,
    log_file: Path,
) -> str:
    """Build a script whose workers are named after `log_file`. It never contains a slide name.

    `config` is the result of `resolve_memory`.
    """
    require_extra("cluster", "dask_jobqueue", "--cluster")
    import dask_jobqueue

    lifetime_s = round(60 * config.walltime_minutes * _LIFETIME_FRACTION)
    worker_arguments = [
        *("--lifetime", f"{lifetime_s}s", "--preload", "slidemaps.cluster.worker_preload"),
        *("--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--protocol", "tls://"),
        *("--tls-key", key, "--tls-cert", certificate, "--tls-ca-file", certificate),
        # These two override dask-jobqueue's values. Its even split of the job's memory would kill
        # the worker that compiles a model.
        *("--memory-limit", f"{config.memory_gb}GB"),
        *(("--nthreads", config.threads_per_worker) if config.gpus else ()),
        *(("--interface", config.interface) if config.interface else ()),
    ]
    job = getattr(dask_jobqueue, SYSTEMS[system].cluster_class).job_cls(
        scheduler=scheduler,
        name=log_file.stem,
        job_name=job_name,
        processes=config.cores,
        job_script_prologue=[
            f"exec >>{shlex.quote(str(log_file))} 2>&1 || exit 1",
            f"trap 'echo {EXIT_MESSAGE}' EXIT",
            *_build_exports(),
            # A worker has no data to spill, so one that paused on low memory would never resume.
            "export DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False",
            # dask's default gives freed memory back at once, only to fault it in again.
            "export MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432",
            *config.prologue,
        ],
        # A safe path keeps a user's own models.py in the working directory from being imported.
        python=f"PYTHONSAFEPATH=1 {shlex.quote(sys.executable)}",
        worker_extra_args=[shlex.quote(str(argument)) for argument in worker_arguments],
        **_build_job_options(system, config, log_file.parent),
    )
    return job.job_script()


def _build_exports() -> list[str]:
    """Export this process's cache settings. Paths are absolute, since PBS starts a job in $HOME."""
    values = {
        name: Path(value).expanduser().absolute() if name in _PATH_VARIABLES else value
        for name in (*_PATH_VARIABLES, *_VALUE_VARIABLES)
        if (value := os.environ.get(name))
    }
    return [f"export {name}={shlex.quote(str(value))}" for name, value in values.items()]


def _build_job_options(system: str, config: BatchConfig, log_directory: Path) -> dict[str, Any]:
    """Return the dask-jobqueue options that generate the script's directives."""
    hours, minutes = divmod(config.walltime_minutes, 60)
    memory_gb = config.memory_gb
    assert memory_gb is not None
    directives: list[str] = []
    options = {
        "cores": config.cores,
        "memory": f"{memory_gb}GB",
        "walltime": f"{hours:02}:{minutes:02}" + ("" if system == "lsf" else ":00"),
        "queue": config.queue,
        SYSTEMS[system].account_option: config.account,
    }
    # This is for the system's own messages alone. The script redirects its output itself.
    if _SAFE_DIRECTIVE_PATTERN.fullmatch(str(log_directory)):
        options["log_directory"] = str(log_directory)
    else:
        directives += ["-o /dev/null", "-e /dev/null"]
    if system == "sge":
        # SGE counts memory per core, grants cores through a parallel environment, and would
        # run the script in csh.
        options["resource_spec"] = f"mem_free={math.ceil(1000 * memory_gb / config.cores)}M"
        directives.append("-S /bin/bash")
        if config.cores > 1 and not any("-pe" in line.split() for line in config.directives):
            directives.append(f"-pe smp {config.cores}")
    if config.resource_spec:
        if system not in ("pbs", "sge"):
            raise UsageError(f"resource_spec is for pbs and sge; on {system}, use directives")
        options["resource_spec"] = config.resource_spec
    return options | {"job_extra_directives": directives + config.directives}
