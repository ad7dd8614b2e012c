"""corrections.geojson, which the viewer shares with QuPath, editors, runs and other viewers."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from slidemaps.pipeline.workspace import Workspace
from slidemaps.viewer import annotations as module
from slidemaps.viewer.annotations import CorrectionsFile
from tests.support.outputs import read_features, read_shapes
from tests.support.slides import make_feature, write_geojson
from wsi.annotations import read_annotations
from wsi.errors import SlideError
from wsi.geometry import PointPx, SizePx, SlideExtent

USER_FEATURE = make_feature(shapely.box(0, 0, 50.5, 50), "Tumör") | {
    "id": "x",
    "note": ["kept", None],
}


def open_corrections(out, origin=(0, 0)):
    (out / "a.svs").mkdir(exist_ok=True)
    return CorrectionsFile(
        out / "a.svs",
        Workspace(out, "a.svs"),
        SlideExtent(SizePx(960, 768), *[PointPx(*origin)] * 2),
    )


def make_square(column, row=0, side=1):
    return shapely.box(10 * column, 10 * row, 10 * (column + side), 10 * (row + side))


strokes = st.tuples(
    st.builds(make_square, st.integers(0, 3), st.integers(0, 3), st.integers(1, 3)),
    st.sampled_from(["benign", "malignant", None]),
)


@settings(max_examples=15)
@given(st.lists(strokes, min_size=1, max_size=5))
def test_strokes_overwrite_and_undo_restores_user_features(stroke_list):
    with tempfile.TemporaryDirectory() as directory:
        corrections = open_corrections(Path(directory))
        write_geojson(corrections.path, USER_FEATURE)
        original = read_features(corrections.path)
        changes = [corrections.paint_polygon(*stroke) for stroke in stroke_list]
        for label in ("benign", "malignant"):
            expected = shapely.Polygon()
            for polygon, stroke_label in stroke_list:
                expected = (
                    expected.union(polygon)
                    if stroke_label == label
                    else expected.difference(polygon)
                )
            actual = read_shapes(corrections.path, label.capitalize())
            assert shapely.union_all(actual).symmetric_difference(expected).area == 0
            assert sum(shapely.area(actual)) == expected.area
        for change in reversed(changes):
            corrections.undo(change)
        assert read_features(corrections.path) == original


@pytest.mark.parametrize("form", ["collection", "list", "feature", "link"])
def test_paint_preserves_user_file_content(tmp_path, form):
    corrections, user_feature = (
        open_corrections(tmp_path, (100, 200)),
        json.loads(json.dumps(USER_FEATURE)),
    )
    collection = {"type": "FeatureCollection", "by": "Dr Ø", "features": [user_feature]}
    if form == "link":
        corrections.path.symlink_to(tmp_path / "elsewhere.geojson")
    content = {"list": [user_feature], "feature": user_feature}.get(form, collection)
    corrections.path.write_text(json.dumps(content, ensure_ascii=False), "utf-8-sig")
    corrections.path.chmod(0o640)
    corrections.paint_polygon(shapely.box(100, 200, 110, 210), "benign")
    assert read_features(corrections.path)[0] == user_feature
    assert read_shapes(corrections.path, "Benign")[0].equals(make_square(0))  # in QuPath's frame
    assert ("Dr Ø" in corrections.path.read_text("utf-8")) == (content is collection)
    assert corrections.path.is_symlink() == (form == "link")
    assert corrections.path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "content", ["", '{"type": "FeatureColl', "<ASAP_Annotations/>", '{"a": 1}']
)
def test_invalid_file_is_not_modified(tmp_path, content):
    (corrections := open_corrections(tmp_path)).path.write_text(content)
    with pytest.raises(SlideError, match="was not modified"):
        corrections.paint_polygon(make_square(0), "benign")
    assert corrections.path.read_text() == content


def test_user_edited_annotation_is_not_modified(tmp_path):
    change = (corrections := open_corrections(tmp_path)).paint_polygon(make_square(0), "benign")
    edited = corrections.path.read_text().replace("Benign", "Tumor")
    corrections.path.write_text(edited)
    assert corrections.paint_polygon(make_square(0), None) == ([], [])
    with pytest.raises(SlideError, match="changed since"):
        corrections.undo(change)
    assert corrections.path.read_text() == edited


def test_concurrent_writers_lose_no_annotations(tmp_path):
    writers = [open_corrections(tmp_path) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writers[n % 2].paint_polygon(make_square(n), "benign"), range(24)))
    assert len(read_features(writers[0].path)) == 24


def test_paint_retries_after_external_write(tmp_path, monkeypatch):
    corrections, pending_writes = open_corrections(tmp_path), [USER_FEATURE]
    monkeypatch.setattr(
        module.os,
        "fsync",
        lambda _: pending_writes and write_geojson(corrections.path, pending_writes.pop()),
    )
    corrections.paint_polygon(make_square(9), "benign")
    assert len(read_features(corrections.path)) == 2


def test_paint_waits_for_publishing_run(tmp_path, monkeypatch):
    (corrections := open_corrections(tmp_path)).paint_polygon(make_square(0), "benign")
    workspace = Workspace(tmp_path, "a.svs")
    workspace.staging_directory.mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "_move_user_files", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            workspace.publish()
    monkeypatch.setattr(module.time, "sleep", lambda _: workspace._finish_publishing())
    corrections.paint_polygon(make_square(1), "benign")
    assert len(read_features(corrections.path)) == 2


def test_sigkill_during_write_preserves_annotations(tmp_path):
    (corrections := open_corrections(tmp_path)).paint_polygon(make_square(0), "benign")
    script = """if True:
        import os, pathlib, sys, shapely
        from slidemaps.viewer.annotations import CorrectionsFile, SlideExtent, Workspace
        out, os.fsync = pathlib.Path(sys.argv[1]), lambda _: os.kill(os.getpid(), 9)
        corrections = CorrectionsFile(out / "a.svs", Workspace(out, "a.svs"), SlideExtent((99, 99)))
        corrections.paint_polygon(shapely.box(0, 0, 99, 99), "malignant")
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    corrections.paint_polygon(make_square(1), "benign")
    assert len(read_shapes(corrections.path, "Benign")) == len(read_features(corrections.path)) == 2


def test_marks_use_origin_declared_by_file(tmp_path):
    extent = SlideExtent(SizePx(960, 768), bounds_origin=PointPx(256, 256))
    (tmp_path / "a.svs").mkdir()
    corrections = CorrectionsFile(tmp_path / "a.svs", Workspace(tmp_path, "a.svs"), extent)
    for content in ("[]", '{"type": "FeatureCollection", "origin_px": [256, 256], "features": []}'):
        corrections.path.write_text(content)
        corrections.paint_polygon(square := shapely.box(300, 300, 400, 400), "benign")
        annotations = read_annotations(corrections.path, extent)
        assert annotations.areas[0].geometry.equals(square) and not annotations.notes
