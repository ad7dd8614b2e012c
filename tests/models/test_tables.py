"""No row or column of a table is dropped silently."""

import pandas as pd
import pytest

from models.data.datasets import find_labeled_images
from models.errors import ModelError
from slidemaps.pipeline.inputs import find_inputs


def write_csv(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "heading", ["case_id", "Patient No", "Patient No.", "subject", "PatientID", "Patient #", "MRN"]
)
def test_patient_heading_aliases(tmp_path, heading):
    [image] = find_labeled_images(write_csv(tmp_path, f"image_path,label,{heading}\na.png,x,P1"))
    assert image.patient == "P1"


@pytest.mark.parametrize("heading", ["MPP (um/px)", "Pixel size [µm]", "microns_per_pixel"])
def test_manifest_heading_aliases(tmp_path, heading):
    text = f"Slide file,{heading},Annotation file,Hospital\na.svs,0.5,a.xml,Leeds"
    [slide] = find_inputs(write_csv(tmp_path, text))
    assert (slide.mpp, slide.annotation, slide.site) == (0.5, tmp_path / "a.xml", "Leeds")


def test_unused_columns_warn(tmp_path, caplog):
    text = "slide,case,patient,Pixel size (nm),Organ\na.svs,C1,P1,250,lung"
    [slide] = find_inputs(write_csv(tmp_path, text))
    assert (slide.patient, slide.mpp) == ("P1", None)
    assert "not used: case, Pixel size (nm), Organ." in caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        'a.svs,"P1,x\nb.svs,P2,x\nc.svs,P3,x',
        'a.svs,P1,"x\nb.svs,P2,x\nc.svs,P3,x\n',
        'a.svs,P1,"x\nb.svs,P2,x\nc.svs,P3,"x"',
        '"a.svs,P1,x\nb.svs,P2,x',
    ],
)
def test_unclosed_quote_error_names_line(tmp_path, rows):
    with pytest.raises(ModelError, match=r"line 2: .*quote"):
        find_inputs(write_csv(tmp_path, f"slide,patient,notes\n{rows}"))


@pytest.mark.parametrize(
    "text",
    [
        "file,label,mpp\n,,(µm/px)\na.png,benign,0.5",
        "file,label,mpp\n,,-\na.png,benign,0.5",
        "```csv\nfile,label,mpp\na.png,benign,0.5\n```",
        "file,label,mpp\na.png,benign,\uff10\uff0e\uff15",
        "file,label,mpp\na.png,benign,0.5\nTotal,,0.5",
    ],
)
def test_units_fence_and_total_are_not_rows(tmp_path, caplog, text):
    for read in (find_labeled_images, find_inputs):
        [item] = read(write_csv(tmp_path, text))
        assert (item.path.name, item.mpp) == ("a.png", 0.5)
    assert ("summary" in caplog.text) == ("Total" in text)


def test_other_unit_row_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="line 2"):
        find_inputs(write_csv(tmp_path, "slide,mpp\n,mm\na.svs,0.5"))


def test_label_spellings_are_one_class(tmp_path):
    text = "file,label\na.png,benign\nb.png,Benign.\nc.png,\uff42enign"
    assert {image.label for image in find_labeled_images(write_csv(tmp_path, text))} == {"benign"}


def test_cell_with_line_breaks(tmp_path):
    path = write_csv(tmp_path, 'slide,notes\na.svs,"pale,\nsee Dr. X"\nb.svs,5" floppy')
    assert [slide.name for slide in find_inputs(path)] == ["a.svs", "b.svs"]


def test_workbook_matches_csv(tmp_path):
    cells = pd.DataFrame({"file": ["a.png", "b.png"], "label": [0, 1], "patient": [7, None]})
    cells["mpp"] = 0.25
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"Read me": ["A study"]}).to_excel(workbook, sheet_name="About")
        cells.to_excel(workbook, sheet_name="Cases", index=False, startrow=2)
    text = "file,label,patient,mpp\na.png,0,7,0.25\nb.png,1,,0.25"
    for read in (find_labeled_images, find_inputs):
        assert read(tmp_path / "t.xlsx") == read(write_csv(tmp_path, text))


def test_merged_cell_fills_rows(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        cells = pd.DataFrame({"patient": ["P1", None, "P2"], "slide": ["a.svs", "b.svs", "c.svs"]})
        cells.to_excel(workbook, sheet_name="Cases", index=False, startrow=1, startcol=1)
        workbook.sheets["Cases"].merge_cells("B3:B4")
    assert [slide.patient for slide in find_inputs(tmp_path / "t.xlsx")] == ["P1", "P1", "P2"]


def test_ambiguous_or_corrupt_workbook_raises(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        for name in ("2023", "2024"):
            pd.DataFrame({"slide": [f"{name}.svs"]}).to_excel(workbook, sheet_name=name)
    with pytest.raises(ModelError, match="'2023' and '2024'"):
        find_inputs(tmp_path / "t.xlsx")
    (tmp_path / "t.xlsx").write_text("slide\na.svs")
    with pytest.raises(ModelError, match="no workbook"):
        find_inputs(tmp_path / "t.xlsx")
