"""Slide discovery and identity: each slide is counted once, also after a move or a copy."""

import os
import shutil

import pandas as pd
import pytest
import shapely

import slidemaps
from slidemaps.pipeline.inputs import find_inputs
from tests.support import slides
from tests.support.outputs import hash_outputs

NO_CLUSTER = {"scheduler": "no such scheduler"}  # any rescoring would fail


@pytest.fixture
def finished_run(run, tmp_path):
    assert run(slides.write_svs_slide(tmp_path / "in/a.svs").parent, tmp_path / "out").all_done
    return tmp_path / "in", tmp_path / "out"


def read_slide_names(output_directory):
    return pd.read_csv(output_directory / "slides.csv").slide.tolist()


def count_report_figures(output_directory):
    return (output_directory / "a.svs/report.html").read_text().count("<figure>")


def test_partial_downloads_and_unsupported_formats_fail(run, tmp_path):
    slides.write_svs_slide(tmp_path / "in/a.svs")
    slides.write_tiff(tmp_path / "in/b.vsi", slides.make_section())  # a VSI file is a TIFF preview
    for name in ("c.svs.partial", "d.tmap"):
        (tmp_path / "in" / name).write_bytes(bytes(99))
    done, vsi, partial, tmap = run(tmp_path / "in", tmp_path / "out", mpp=1)
    assert done.status == "done" and "unfinished download" in partial.error
    assert "VSI" in vsi.error and "convert" in vsi.error and "convert" in tmap.error
    assert slidemaps.info(tmp_path / "in").error.notna().tolist() == [False, True, True, True]


def test_discovery_skips_output_directories(finished_run):
    directory = finished_run[0]
    slides.write_svs_slide(directory / "sub/b.svs")
    (directory / "sub/.slidemaps").mkdir()
    slidemaps.info(directory, directory / "check")
    shutil.copytree(finished_run[1], directory / "earlier")
    assert [slide.name for slide in find_inputs(directory)] == ["a.svs", "sub/b.svs"]


def test_ambiguous_annotation_file_is_rejected(tmp_path):
    for patient in ("P1", "P2"):
        slides.write_svs_slide(tmp_path / f"in/{patient}/HE.svs")
        (tmp_path / f"mirror/{patient}").mkdir(parents=True)
        slides.write_geojson(
            tmp_path / f"mirror/{patient}/HE.json", slides.make_feature(shapely.box(0, 0, 9, 9))
        )
    with pytest.raises(slidemaps.SlideError, match=r"either .*P1.* or .*P2"):
        find_inputs(tmp_path / "in", annotations=tmp_path / "mirror/P1")
    mirrored = find_inputs(tmp_path / "in", annotations=tmp_path / "mirror")
    assert [slide.resolve_annotation_file().parent.name for slide in mirrored] == ["P1", "P2"]


@pytest.mark.parametrize("change", ["touch", "copy", "move", "rename", "name its parent"])
def test_slide_is_identified_by_content(run, finished_run, change):
    directory, output_directory = finished_run
    path, figure_count = directory / "a.svs", count_report_figures(output_directory)
    if change == "touch":
        os.utime(path, (1, 1))
    elif change == "rename":
        path = path.rename(directory / "b.svs")
    elif change == "name its parent":
        directory = directory.parent
    else:
        directory = shutil.copytree(
            directory, directory.with_name("new"), copy_function=shutil.copyfile
        )
        if change == "move":
            path.unlink()
        path = directory / "a.svs"
    [result] = run(directory, output_directory, **NO_CLUSTER)
    assert result.status == "done" and read_slide_names(output_directory) == ["a.svs"]
    assert result.summary["provenance"]["slide"]["path"] == str(path)
    assert result.tile_images()[0].compute().shape == (96, 96, 3)
    slidemaps.export(output_directory, threshold=0.9)
    assert count_report_figures(output_directory) == figure_count > 0 and not list(
        output_directory.rglob("*.kept*")
    )


def test_change_with_same_size_and_mtime_is_detected(run, tmp_path):
    pixels = slides.make_section()
    path = slides.write_tiff(tmp_path / "a.tiff", pixels)
    run(path, tmp_path / "out")
    stat = path.stat()
    slides.write_tiff(path, slides.paint_box(pixels, (600, 500, 700, 600), slides.PURPLE))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "another slide" in run(path, tmp_path / "out")[0].error


def test_report_retains_images_without_slide(finished_run):
    figure_count = count_report_figures(finished_run[1])
    shutil.rmtree(finished_run[0])
    slidemaps.export(finished_run[1], min_region_mm2=0.01)
    assert count_report_figures(finished_run[1]) == figure_count > 0


def test_different_slide_with_same_name_is_rejected(finished_run, tmp_path):
    directory, output_directory = finished_run
    slides.write_svs_slide(tmp_path / "other/a.svs", slides.make_section()[::-1])
    moved = directory.rename(tmp_path / "moved")
    with pytest.raises(slidemaps.SlideError, match="not the slide that was mapped"):
        slidemaps.review_export(
            output_directory, tmp_path / "wrong", count=1, slides=tmp_path / "other"
        )
    assert slidemaps.review_export(output_directory, tmp_path / "right", count=1, slides=moved)


def test_duplicate_slide_gets_warning(run, finished_run, caplog):
    shutil.copy(finished_run[0] / "a.svs", finished_run[0] / "b.svs")
    table = run(*finished_run).table
    assert "exact copy of a.svs" in table.warnings[1] and "b.svs of a.svs" in caplog.text
    assert pd.read_csv(finished_run[1] / "slides.csv").warnings.notna().tolist() == [False, True]


@pytest.mark.parametrize("name", ["a.svs backup", "old/a.svs"])
def test_copied_result_is_preserved_and_not_counted(run, finished_run, name):
    directory, output_directory = finished_run
    before = hash_outputs(shutil.copytree(output_directory / "a.svs", output_directory / name))
    (output_directory / "notes").mkdir()
    (output_directory / "notes/summary.json").write_text('{"mine": 1}')
    assert (
        len(slidemaps.export(output_directory, threshold=0.9))
        == len(slidemaps.status(output_directory))
        == 1
    )
    assert run(directory, output_directory, overlap=0.5, overwrite=True).all_done
    assert hash_outputs(output_directory / name) == before and read_slide_names(
        output_directory
    ) == ["a.svs"]
