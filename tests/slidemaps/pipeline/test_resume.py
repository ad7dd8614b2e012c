"""Resuming a run: skipping finished slides, detecting changes and preserving user files."""

import shutil

import pytest
import shapely

import slidemaps
from slidemaps.exports.settings import ExportSettings
from slidemaps.modeling.provenance import (
    PROVENANCE_FILE,
    ProvenanceIndex,
    TrainingProvenance,
    TrainingRecord,
)
from slidemaps.output_directory import OutputDirectory
from slidemaps.pipeline.tasks import finish_slide
from slidemaps.pipeline.workspace import Workspace
from slidemaps.results.layout import find_model
from slidemaps.results.tile_store import open_tile_store
from tests.support import slides
from tests.support.inline_workers import InlineWorkers, kill_before_rename
from tests.support.outputs import hash_outputs
from tiling.grid import Block, TileStatus
from wsi.files import compute_fingerprint, compute_stat_hash


@pytest.fixture
def finished_run(run, tmp_path):
    path, output_directory = slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out"
    assert run(path, output_directory).all_done
    return path, output_directory


def test_finished_slide_is_skipped_without_cluster(run, finished_run):
    mtime_ns = (finished_run[1] / "a.svs/tiles.csv").stat().st_mtime_ns
    assert run(*finished_run, scheduler="no such scheduler").all_done
    assert (finished_run[1] / "a.svs/tiles.csv").stat().st_mtime_ns == mtime_ns
    assert slidemaps.status(finished_run[1]).status.tolist() == ["done"]


@pytest.mark.parametrize("changed", ["slide", "model", "overlap", "mpp", "roi"])
def test_changed_input_requires_overwrite(run, model_pair, finished_run, changed):
    path, output_directory = finished_run
    roi = slides.write_geojson(
        path.with_suffix(".json"), slides.make_feature(shapely.box(0, 0, 400, 400))
    )
    changes = {"model": model_pair[0], "overlap": 0.5, "mpp": 0.5, "roi": roi}
    options = {changed: changes[changed]} if changed in changes else {}
    if changed == "slide":
        slides.write_svs_slide(path, slides.make_section()[::-1])
    before = hash_outputs(output_directory)
    [result] = run(path, output_directory, **options)
    assert result.status == "failed" and changed in result.error and "--overwrite" in result.error
    assert hash_outputs(output_directory) == before
    assert run(path, output_directory, overwrite=True, **options).all_done
    run(path, output_directory.with_name("fresh"), **options)
    assert (
        before
        != hash_outputs(output_directory)
        == hash_outputs(output_directory.with_name("fresh"))
    )


def test_new_threshold_reuses_scores(run, finished_run):
    path, output_directory = finished_run
    before = slidemaps.open_results(output_directory)[0].summary
    [result] = run(path, output_directory, threshold=0.001)
    assert result.summary["malignant_fraction"] == 1 > before["malignant_fraction"]
    assert result.summary["seconds"]["score"] == before["seconds"]["score"]
    assert run(path, output_directory)[0].summary == result.summary


def test_failed_overwrite_preserves_result(run, finished_run):
    path, output_directory = finished_run
    before = hash_outputs(output_directory)
    path.write_text("no longer a slide")
    assert run(path, output_directory, overwrite=True)[0].status == "failed"
    assert hash_outputs(output_directory) == before


def test_partial_scores_of_other_model_are_not_reused(run, model_pair, finished_run):
    path, output_directory = finished_run
    workspace = Workspace(output_directory, "a.svs")
    workspace.start_scoring(compute_stat_hash(path)[0])
    workspace.result_directory.rename(workspace.staging_directory)
    assert slidemaps.status(output_directory).status.tolist() == ["interrupted"]
    for directory in (output_directory, output_directory.with_name("fresh")):
        run(path, directory, model=model_pair[::-1])
    assert hash_outputs(output_directory) == hash_outputs(output_directory.with_name("fresh"))


def test_interrupted_publication_is_completed(run, finished_run):
    path, output_directory = finished_run
    before, workspace = hash_outputs(output_directory), Workspace(output_directory, "a.svs")
    (workspace.root / "replaced").mkdir(parents=True)
    workspace.result_directory.rename(workspace.staging_directory)
    assert (
        run(path, output_directory, scheduler="no such scheduler").all_done
        and hash_outputs(output_directory) == before
    )


def test_deleted_output_is_regenerated(run, finished_run):
    before = hash_outputs(finished_run[1])
    (finished_run[1] / "a.svs/tiles.csv").unlink()
    assert run(*finished_run).all_done and hash_outputs(finished_run[1]) == before


def test_user_directory_and_slide_are_never_replaced(run, tmp_path):
    path = slides.write_svs_slide(tmp_path / "a.svs")
    (tmp_path / "out/a.svs").mkdir(parents=True)
    (tmp_path / "out/a.svs/thesis.docx").write_text("mine")
    for output_directory in (tmp_path / "out", tmp_path):
        assert "not a slidemaps result" in run(path, output_directory, overwrite=True)[0].error
    assert path.is_file() and (tmp_path / "out/a.svs/thesis.docx").exists()


def test_manifest_named_slides_csv_is_never_replaced(run, tmp_path):
    slides.write_svs_slide(tmp_path / "in/a.svs")
    (tmp_path / "slides.csv").write_text("slide\nin/a.svs\n")
    with pytest.raises(slidemaps.SlideError, match="would be replaced"):
        run(tmp_path / "slides.csv", tmp_path)


@pytest.mark.parametrize("shards", [("1/2", "2/2"), ("0/2", "1/2")])
def test_shards_in_one_directory_match_single_run(run, tmp_path, shards):
    for name in "abc":
        slides.write_svs_slide(tmp_path / f"in/{name}.svs", slides.make_section()[:300, :400])
    run(tmp_path / "in", tmp_path / "whole")
    assert sum(len(run(tmp_path / "in", tmp_path / "out", shard=shard)) for shard in shards) == 3
    assert hash_outputs(tmp_path / "out") == hash_outputs(tmp_path / "whole")


def test_temporary_files_are_not_published(run, tmp_path):
    [result] = run(slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "out")
    leftovers = [
        result.directory / f".{32 * 'f'}.part.html",
        result.directory / "maps.zarr/0/0.1f.partial",
    ]
    for path in leftovers:
        path.touch()
    finish_slide(result.directory, [], ExportSettings("a.svs"), {})
    assert not any(path.exists() for path in leftovers)


def test_resume_retries_unreadable_tiles(run, finished_run):
    path, output_directory = finished_run
    before, directory = hash_outputs(output_directory), output_directory / "a.svs"
    # Simulate a transient network error: the slide is valid, but a tile is marked unreadable.
    store = open_tile_store(directory / "tiles.zarr")
    store.get_array("status")[2, 2] = TileStatus.UNREADABLE
    store.commit_block(Block(0, 0, store.block_side))
    OutputDirectory(directory).record("tiles.zarr")
    assert slidemaps.export(output_directory)[0].status == "partial"
    assert run(path, output_directory).all_done and hash_outputs(output_directory) == before


def test_corrupt_slide_is_not_rescored(run, tmp_path):
    path = slides.corrupt_tile(slides.write_svs_slide(tmp_path / "a.svs"), 6)
    first = run(path, tmp_path / "out")[0].summary
    assert first["status"] == "partial" and run(path, tmp_path / "out")[0].summary == first


def test_report_follows_a_summary_that_was_amended_alone(run, finished_run):
    path, output_directory = finished_run
    [result] = slidemaps.open_results(output_directory)
    with OutputDirectory(result.directory).amend("summary.json") as summary_path:
        result.outcome.model_copy(update={"patient": "P-0042"}).write(summary_path)
    assert run(path, output_directory, scheduler="no such scheduler").all_done
    assert "P-0042" in (result.directory / "report.html").read_text("utf-8")


def test_result_without_summary_remains_in_the_cohort(finished_run):
    directory = finished_run[1] / "a.svs"
    (directory / "summary.json").unlink()
    assert slidemaps.open_results(finished_run[1]).all_done
    shutil.rmtree(directory / ".slidemaps")
    assert "lost its summary.json" in slidemaps.open_results(finished_run[1])[0].error


def test_corrections_follow_the_slide_and_not_its_name(run, finished_run, caplog):
    path, output_directory = finished_run
    (corrections := output_directory / "a.svs/corrections.geojson").write_text("mine")
    assert run(path, output_directory, overlap=0.5, overwrite=True).all_done
    assert corrections.exists()
    slides.write_svs_slide(path, slides.make_section()[::-1])
    assert run(path, output_directory, overwrite=True).all_done
    assert not corrections.exists() and "drawn on the slide that this one replaces" in caplog.text
    assert corrections.with_name("corrections.kept.geojson").read_text() == "mine"


def test_interrupted_run_has_recorded_its_models(model_pair, tmp_path, monkeypatch):
    model = shutil.copytree(model_pair[0], tmp_path / "model")
    (model / PROVENANCE_FILE).parent.mkdir()
    path = slides.write_svs_slide(tmp_path / "a.svs")
    training = TrainingRecord.from_slides({compute_fingerprint(path): "train"})
    (model / PROVENANCE_FILE).write_text(TrainingProvenance(trainings=[training]).model_dump_json())
    InlineWorkers().install(monkeypatch)
    with kill_before_rename(tmp_path / "out", "out/slides.csv"):
        slidemaps.run(path, tmp_path / "out", model=model)
    [result] = slidemaps.open_results(tmp_path / "out")
    assert not (tmp_path / "out/slides.csv").exists()
    assert ProvenanceIndex().get_split(result, None) == "train"
    assert find_model(tmp_path / "out", result.outcome.provenance.models[0]).directory == model


def test_annotation_edited_before_planning_is_not_resumed(model_pair, tmp_path, monkeypatch):
    path, roi = slides.write_svs_slide(tmp_path / "a.svs"), tmp_path / "roi.json"
    slides.write_geojson(roi, slides.make_feature(shapely.box(0, 0, 400, 400)))
    edited = slides.make_feature(shapely.box(0, 0, 800, 400))
    workers = InlineWorkers().install(monkeypatch)
    workers.before_task = lambda task_name: slides.write_geojson(roi, edited)
    [result] = slidemaps.run(path, tmp_path / "out", model=model_pair, roi=roi)
    assert "annotation file changed" in result.error and not list(tmp_path.rglob("tiles.zarr"))
