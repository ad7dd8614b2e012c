"""Manifests of public datasets and other tools, and the lookup of their identifiers."""

import logging
from pathlib import Path

import pandas as pd
import pytest

import slidemaps
from slidemaps import SlideError
from slidemaps.pipeline.inputs import find_inputs
from slidemaps.pipeline.manifest import SlideIndex
from tests.support import dicom, slides

UUID = "0d3ddab0-4c6e-4f96-88dc-3c9813d9c292"
BARCODE = "TCGA-AA-0001-01Z-00-DX1"
GDC_NAME = f"{BARCODE}.{UUID.upper()}.svs"
GDC_PATH = f"{UUID}/{GDC_NAME}"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    ("name", "text", "expected", "patient"),
    [
        ("clam.csv", "case_id,slide_id,label\np0,s_1.v2,tumor", "s_1.v2.tiff", "p0"),
        ("panda.csv", "image_id,isup_grade\n0a0a,4", "train_images/0a0a.tiff", None),
        ("slideflow.csv", "patient,slide\np0,s_1", "s_1.mrxs", "p0"),
        ("gdc_manifest.txt", f"id\tfilename\tmd5\n{UUID}\t{GDC_NAME}\t0", GDC_PATH, None),
        ("sheet.tsv", f"File ID\tFile Name\tCase ID\n{UUID}\t{GDC_NAME}\tA", GDC_PATH, "A"),
        ("clinical.csv", f"slide_submitter_id\n{BARCODE}", GDC_PATH, None),
        ("bracs.csv", "WSI Filename,Patient Id\nbracs_1,7", "train/BRACS_1.ome.tif", "7"),
        ("nested.csv", "slide_id\nP2\\HE", "scans/P2/HE.svs", None),
        ("both.csv", "slide_id,path\ns_1,scans/P1/HE.svs", "scans/P1/HE.svs", None),
    ],
)
def test_identifier_resolves_to_slide(tmp_path, name, text, expected, patient):
    create_files(
        tmp_path, "s_1.v2.tiff", "s_1.mrxs", "s_1/Slidedat.ini", "masks/s_1.jpg", GDC_PATH,
        f"{UUID}/logs/{GDC_NAME}.parcel", "train_images/0a0a.tiff", "masks/0a0a_mask.tiff",
        "train/BRACS_1.ome.tif", "scans/P1/HE.svs", "scans/P2/HE.svs",
    )  # fmt: skip
    (tmp_path / name).write_text(text)
    [slide] = find_inputs(tmp_path / name)
    assert (slide.path, slide.patient, slide.lookup_error) == (tmp_path / expected, patient, None)


@pytest.mark.parametrize(
    ("identifier", "cause"),
    [
        ("a", r"matches 3 slides.*a\.svs, a\.tiff, old/a\.svs"),
        ("b", "does not exist.*--slides"),
        ("P1/HE.svs", "does not exist"),
        ("P1/a.svs", "does not exist"),
    ],
)
def test_unresolved_identifier_fails_only_its_row(tmp_path, identifier, cause):
    create_files(tmp_path, "a.svs", "a.tiff", "old/a.svs", "b.v2.svs", "P2/HE.svs")
    (tmp_path / "m.csv").write_text(f"slide_id\n{identifier}\nb.v2")
    failed, resolved = find_inputs(tmp_path / "m.csv")
    resolved.require_readable()
    with pytest.raises(SlideError, match=cause):
        failed.open()


def test_slide_directory_replaces_manifest_directory(tmp_path):
    create_files(tmp_path, "a.svs", "moved/x/a.svs", "moved/P1/b.svs", "moved/P2/b.svs")
    dicom.write_instance(tmp_path / "moved/x/c.v2/1.dcm", slides.make_background(8, 8))
    frame = pd.DataFrame({"slide_id": ["a", "D:\\scans\\P2\\b.svs", "c.v2"]})
    actual = find_inputs(frame, slide_directory=tmp_path / "moved")
    expected = ["x/a.svs", "P2/b.svs", "x/c.v2"]
    assert [slide.path for slide in actual] == [tmp_path / "moved" / name for name in expected]
    with pytest.raises(SlideError, match="none was given"):
        find_inputs(tmp_path / "a.svs", slide_directory=tmp_path)
    with pytest.raises(SlideError, match="must be a directory"):
        find_inputs(frame, slide_directory=tmp_path / "absent")


def test_index_prefers_exact_case_and_complete_name():
    index = SlideIndex(map(Path, ["a.svs", "A.svs", "a.svs.tiff"]))
    assert index.resolve_identifier(Path("A")) == [Path("A.svs")]
    assert index.resolve_identifier(Path("a.svs")) == [Path("a.svs")]


@pytest.mark.parametrize("include_extra", [False, True])
def test_label_column_gets_no_warning(tmp_path, caplog, include_extra):
    (tmp_path / "m.csv").write_text("slide,Label\na.svs,benign")
    with caplog.at_level(logging.WARNING):
        find_inputs(tmp_path / "m.csv", include_extra=include_extra)
    assert not caplog.records


def test_run_and_validate_resolve_same_identifiers(run, tmp_path):
    slides.write_svs_slide(tmp_path / "scans/a.svs", slides.make_section()[:400, :500])
    manifest = pd.DataFrame({"slide_id": ["a", "absent"], "label": "malignant"})
    results = run(manifest[["slide_id"]], tmp_path / "out", slides=tmp_path / "scans")
    assert results["a.svs"].status == "done" and "--slides" in results["absent"].error
    metrics = slidemaps.validate(results["a.svs"], tmp_path / "metrics", manifest=manifest)
    assert metrics["slides"] == 1 and metrics["diagnoses"]
