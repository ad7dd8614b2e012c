"""`slidemaps run`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from slidemaps.commands import options
from slidemaps.commands.options import Bounds, command, make_option
from slidemaps.commands.printing import print_results
from slidemaps.errors import UsageError

if TYPE_CHECKING:
    from slidemaps.api import Results


@command(print_results)
def run(
    inputs: options.Slides,
    out: options.OutputDirectory,
    *,
    slides: options.ManifestSlides = None,
    model: options.Models = None,
    mpp: options.Mpp = None,
    roi: options.Roi = None,
    overlap: Annotated[
        float, make_option("the fraction by which tiles overlap"), Bounds(0, 0.75)
    ] = 0.0,
    threshold: options.ThresholdOverride = None,
    device: options.Device = "auto",
    precision: Annotated[
        Literal["auto", "fp32"],
        make_option("auto uses 8 bits on a CPU and 16 on a GPU, where they agree with fp32"),
    ] = "auto",
    workers: options.WorkerCount = None,
    scheduler: Annotated[str | None, make_option("use the dask cluster at this address")] = None,
    cluster: Annotated[
        Literal["slurm", "pbs", "lsf", "sge"] | None, make_option("start workers as batch jobs")
    ] = None,
    cluster_config: Annotated[
        options.PathArgument | None,
        make_option("a TOML file with the jobs' cores, memory, queue and wall time"),
    ] = None,
    shard: Annotated[
        str | None, make_option("I/N: process the I-th of N shards of the slides")
    ] = None,
    overwrite: options.Overwrite = False,
    task_timeout: Annotated[
        float, make_option("seconds after which one task counts as hung"), Bounds(1, 1e6)
    ] = 1800,
    progress: options.Progress = True,
) -> "Results":
    """Classify and explain every tile of the given slides.

    Running it again resumes. A slide that fails gets the status `failed`.

    Returns:
        The results of the slides. A failed slide does not raise: check its `status` and `error`.

    Raises:
        SlideError: If an argument is invalid, no slide is found, the workers cannot start, or an
            output would replace a file that slidemaps did not write.
        ModelError: If a model cannot be loaded, or `device` is not available.
    """
    from slidemaps.cluster.workers import ClusterOptions
    from slidemaps.modeling.model_resolver import find_models
    from slidemaps.modeling.provenance import save_provenance
    from slidemaps.pipeline.inputs import filter_paths, find_inputs, to_sources
    from slidemaps.pipeline.job import RunSettings
    from slidemaps.pipeline.runner import prepare_batch, run_batch
    from slidemaps.pipeline.workspace import assign_unique_names, finish_interrupted_publications
    from slidemaps.results.layout import save_model_paths

    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    cluster_options = ClusterOptions(
        workers, scheduler, cluster, Path(cluster_config) if cluster_config else None
    )
    directory, sources, shard_slice = Path(out).resolve(), to_sources(inputs), _parse_shard(shard)
    slide_inputs = find_inputs(sources, mpp, roi, include_extra=True, slide_directory=slides)
    finish_interrupted_publications(directory)
    slide_inputs = assign_unique_names(slide_inputs, directory)[shard_slice]
    bundles = tuple(find_models(model))
    settings = RunSettings(bundles, overlap, threshold, device, precision, task_timeout, overwrite)
    prepare_batch(slide_inputs, directory, settings, filter_paths(sources))
    # Before the first slide, because `validate` and `view` also read an interrupted run.
    save_provenance(directory, bundles)
    save_model_paths(directory, bundles)
    return run_batch(slide_inputs, directory, settings, cluster_options, progress)


def _parse_shard(shard: str | None) -> slice:
    """Parse `I/N` into a slice of the slides. Shard N equals shard 0, so I may start at 0 or 1."""
    if shard is None:
        return slice(None)
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", shard)
    if not match or int(match[1]) > int(match[2]):
        raise UsageError(f"--shard must be I/N with I from 1 to N, such as 3/10, not {shard!r}")
    index, count = int(match[1]), int(match[2])
    return slice((index - 1) % count, None, count)
