"""Manifests and names."""

import csv
import shutil

import pytest
from hypothesis import given, settings

from slidemaps import ModelError, SlideError
from slidemaps.pipeline.inputs import find_inputs
from tests.support import slides
from tests.support.mutation import mutate_samples

VALID_MANIFEST = "slide,patient,site,mpp\nsub/a.svs,007,Zürich,0.25\nb.svs,P2,,\n"


@pytest.mark.parametrize(
    "text",
    [
        VALID_MANIFEST,
        "\ufeffSlide;Patient ID;SITE;MPP\r\nsub\\a.svs;007;Zürich;0,25\r\nb.svs;P2;;\r\n",
        "Cohort 2024,,,\n,,,\n" + VALID_MANIFEST.replace("\nb", "\n,,,\n\nb") + ",,,\n",
        'notes,mpp,file,site,patient\n"a, b","0,25", sub/a.svs ,Zürich,007\n,NA,b.svs,,P2',
        VALID_MANIFEST.replace(",", "\t"),
    ],
)
def test_manifest_accepts_common_csv_dialects(tmp_path, text):
    (tmp_path / "m.csv").write_text(text, encoding="utf-8", newline="")
    assert [(s.path, s.patient, s.site, s.mpp) for s in find_inputs(tmp_path / "m.csv")] == [
        (tmp_path / "sub/a.svs", "007", "Zürich", 0.25),
        (tmp_path / "b.svs", "P2", None, None),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VALID_MANIFEST.encode("cp1252"), "CSV UTF-8"),
        (b"a.svs\nb.svs\n", "header row"),
        (b"slide,mpp\na.svs,0,25\n", "line 2: more cells"),
        (b"slide,mpp\na.svs,40x\n", "line 2: the mpp '40x'"),
        (b"slide,path\na.svs,b.svs\n", "two columns"),
        (b"slide,patient\na.svs,1\na.svs,2\n", "listed twice"),
        (b"slide\n", "holds no slides"),
    ],
)
def test_ambiguous_manifest_error_names_cause(tmp_path, content, cause):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises((SlideError, ModelError), match=cause):
        find_inputs(tmp_path / "m.csv")


@settings(max_examples=600)
@given(mutate_samples(VALID_MANIFEST, VALID_MANIFEST.replace(",", ";")))
def test_mutated_manifest_parses_or_raises_project_error(tmp_path, content):
    (tmp_path / "m.csv").write_bytes(content)
    try:
        assert all(s.path.is_absolute() for s in find_inputs(tmp_path / "m.csv"))
    except (SlideError, ModelError) as error:
        assert str(tmp_path) in str(error)


def test_result_names_are_unique_and_stable(run, tmp_path):
    names = [
        "a.svs", "a.tiff", "sub/a.svs", "case.1.svs", "case.2.svs", "case 1 .tif",
        "é/切片 #1&.SVS", "100%20 [x]?::*.svs",
    ]  # fmt: skip
    cohort, output_directory = tmp_path / "in", tmp_path / "in/results"
    for name in names:
        slides.write_svs_slide(cohort / name, slides.make_section()[:300, :300])
    first = run(cohort, output_directory)
    assert first.all_done and sorted(result.name for result in first) == sorted(names)

    slides.write_svs_slide(tmp_path / "later/a.svs")
    second = run([tmp_path / "later", cohort], output_directory)
    assert second.all_done and len(second) == 9 and second[0].name.startswith("a.svs-")
    assert [result.summary for result in list(second)[1:]] == [result.summary for result in first]
    assert run(tmp_path / "later", output_directory)[0].name == second[0].name


def test_moved_slide_retains_results(run, tmp_path):
    first = run(slides.write_svs_slide(tmp_path / "old/a.svs"), tmp_path / "out")[0].summary
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert run(tmp_path / "new", tmp_path / "out")[0].summary["seconds"] == first["seconds"]


def test_names_are_escaped_in_csv_and_html(run, tmp_path):
    for name in ("=1+1.svs", "<b>x.svs"):
        slides.write_svs_slide(tmp_path / name)
    (tmp_path / "m.csv").write_text("slide,patient\n=1+1.svs,@SUM(A1)\n<b>x.svs,<i>\n")
    assert run(tmp_path / "m.csv", tmp_path / "out").all_done
    rows = list(csv.reader((tmp_path / "out/slides.csv").read_text().splitlines()))
    assert [row[:2] for row in rows[1:]] == [["<b>x.svs", "<i>"], ["'=1+1.svs", "'@SUM(A1)"]]
    for page in (tmp_path / "out").rglob("*.html"):
        assert "<b>x" not in page.read_text() and "<i>" not in page.read_text()
    assert "&lt;b&gt;x.svs" in (tmp_path / "out/<b>x.svs/report.html").read_text()
