"""Slideflow's ROI tables, as it writes them and as spreadsheets save them."""

import pytest
from shapely import box

from wsi.annotations import find_annotation_file, read_annotations
from wsi.errors import SlideError

TUMOR, STROMA = box(0, 0, 100.5, 100), box(200, 0, 300, 100)


def format_table(*rois):
    rows = [
        f"ROI_{index},{label},{x},{y}"
        for index, (label, polygon) in enumerate(rois)
        for x, y in polygon.exterior.coords[:-1]
    ]
    return "\n".join(["roi_name,label,x_base,y_base", *rows, ""])


TABLE = format_table(("tumor", TUMOR), ("stroma", STROMA))


def read_table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return [(a.class_name, a.geometry) for a in read_annotations(tmp_path / "a.csv").areas]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("ROI_0", "roi_0", 1),
        TABLE.replace(",", ";").replace(".", ","),
        "Slide a\n\n" + TABLE.replace(",", "\t") + "\t\t\t\n",
        TABLE.replace("roi_name,label,x_base,y_base", '"ROI Name", Label, X_base, Y_base'),
        "\n".join(",".join(line.split(",")[::-1]) for line in TABLE.splitlines()),
    ],
)
def test_table_variants_give_same_areas(tmp_path, text):
    (first, tumor), (second, stroma) = read_table(tmp_path, text)
    assert (first, second) == ("tumor", "stroma") and tumor.equals(TUMOR) and stroma.equals(STROMA)


def test_nested_roi_of_same_label_is_hole(tmp_path):
    hole, island = box(10, 10, 90, 90), box(40, 40, 60, 60)
    text = format_table(("", TUMOR), ("None", hole), ("", island), ("fat", box(1, 1, 5, 5)))
    areas = [(name, geometry.area) for name, geometry in read_table(tmp_path, text)]
    assert areas == [(None, TUMOR.area - hole.area), (None, island.area), ("fat", 16)]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (TABLE.replace("100.5", "left", 1), "utf-8", "x_base on line 2 is 'left'"),
        (TABLE.replace("100.5", '"1,005"', 1), "utf-8", "may group thousands"),
        (TABLE.replace("100.5", "100,5", 1), "utf-8", "line 2 must have"),
        (TABLE.replace("ROI_0", "ROI_0.", 1), "utf-8", "'ROI_0.' on line 2 has under 3 vertices"),
        (TABLE.replace("tumor", "fat", 1), "utf-8", "different labels on lines 2 and 3"),
        (TABLE, "utf-16", "CSV UTF-8"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, text, encoding, cause):
    with pytest.raises(SlideError, match=cause):
        read_table(tmp_path, text, encoding)


def test_lookup_ignores_other_tables_next_to_slide(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    (tmp_path / "b.csv").write_text("slide,label\nb.svs,benign\n")
    assert find_annotation_file(tmp_path / "a.svs", tmp_path).name == "a.csv"
    with pytest.raises(SlideError, match="has no"):
        find_annotation_file(tmp_path / "b.svs", tmp_path)
