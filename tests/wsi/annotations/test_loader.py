import gzip
import json

import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.mutation import mutate_samples
from tests.support.slides import make_feature, write_geojson, write_svs_slide
from wsi.annotations import find_annotation_file, loader, read_annotations
from wsi.errors import SlideError
from wsi.geometry import PointPx, SizePx
from wsi.slide import Slide

SQUARE = shapely.box(0, 0, 100, 100)
GEOMETRY = shapely.geometry.mapping(SQUARE)
ASAP = """<ASAP_Annotations><Annotations>
<Annotation Type="Polygon" PartOfGroup="_0"><Coordinates><Coordinate X="0" Y="0"/>
<Coordinate X="100,0" Y="0"/><Coordinate X="100" Y="100"/><Coordinate X="0" Y="100"/>
</Coordinates></Annotation>
<Annotation Type="Rectangle" PartOfGroup="_2"><Coordinates><Coordinate X="10" Y="10"/>
<Coordinate X="20" Y="10"/><Coordinate X="20" Y="20"/><Coordinate X="10" Y="20"/>
</Coordinates></Annotation>
<Annotation Type="Dot"><Coordinates><Coordinate X="5" Y="5"/></Coordinates></Annotation>
</Annotations></ASAP_Annotations>"""
IMAGESCOPE = """<Annotations><Annotation Name="Tumor"><Regions>
<Region Type="1"><Vertices><Vertex X="0" Y="0"/><Vertex X="100" Y="100"/></Vertices></Region>
<Region Type="1" NegativeROA="1"><Vertices><Vertex X="10" Y="10"/><Vertex X="20" Y="20"/>
</Vertices></Region>
<Region Type="4"><Vertices><Vertex X="0" Y="0"/><Vertex X="9" Y="9"/></Vertices></Region>
</Regions></Annotation></Annotations>"""


def read_content(tmp_path, content, name="a.geojson"):
    text = content if isinstance(content, str) else json.dumps(content)
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_annotations(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "class_name"),
    [
        (GEOMETRY, None),
        ([GEOMETRY], None),
        (make_feature(SQUARE), None),
        ([make_feature(SQUARE, "Nécrose")], "Nécrose"),
        (make_feature(SQUARE) | {"properties": None}, None),
        (make_feature(SQUARE) | {"properties": {"classification": "Tumor"}}, "Tumor"),
        (make_feature(SQUARE) | {"properties": {"classification": {"names": ["A", "B"]}}}, "A: B"),
        ("\ufeff" + json.dumps(GEOMETRY), None),
    ],
)
def test_qupath_geojson_variants_are_parsed(tmp_path, content, class_name):
    [area] = read_content(tmp_path, content).areas
    assert area.geometry.equals(SQUARE) and area.class_name == class_name


def test_gzipped_geojson_is_parsed(tmp_path):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(json.dumps(GEOMETRY).encode()))
    assert read_annotations(tmp_path / "a.geojson.gz").areas[0].geometry.equals(SQUARE)


@pytest.mark.parametrize(("text", "skipped"), [(ASAP, "Dot"), (IMAGESCOPE, "ruler")])
def test_xml_subtracts_negatives_and_reports_skipped(tmp_path, text, skipped):
    result = read_content(tmp_path, text, "a.xml")
    assert [(area.class_name, area.geometry.area) for area in result.areas] == [("Tumor", 9900)]
    assert f"1 × {skipped}" in result.notes[0]


def test_points_and_lines_are_reported(tmp_path):
    others = [make_feature(shapely.Point(1, 1)), make_feature(shapely.LineString([(0, 0), (5, 5)]))]
    result = read_content(tmp_path, [make_feature(SQUARE), *others])
    assert len(result.areas) == 1 and result.skipped == {"Point": 1, "LineString": 1}


def test_self_intersecting_polygon_retains_both_halves(tmp_path):
    bow_tie = shapely.Polygon([(0, 0), (100, 100), (100, 0), (0, 100)])
    [area] = read_content(tmp_path, make_feature(bow_tie)).areas
    assert area.geometry.is_valid and area.geometry.area == 5000


def test_qupath_origin_applies_only_to_geojson(tmp_path):
    (tmp_path / "a.xml").write_text(ASAP)
    paths = (write_geojson(tmp_path / "a.geojson", make_feature(SQUARE)), tmp_path / "a.xml")
    with Slide(write_svs_slide(tmp_path / "a.svs")) as slide:
        slide.reader.qupath_origin = PointPx(7, 9)
        bounds = [read_annotations(path, slide).areas[0].geometry.bounds for path in paths]
    assert bounds == [(7, 9, 107, 109), (0, 0, 100, 100)]


@pytest.mark.parametrize(
    ("geometry", "extent"),
    [
        (shapely.box(2000, 10, 2100, 90), r"\(2000, 10\) to \(2100, 90\)"),
        (shapely.box(960, 10, 1100, 90), r"\(960, 10\)"),
        (shapely.Point(5, 5), "0 × 0"),
    ],
)
def test_off_slide_region_error_names_both_extents(tmp_path, geometry, extent):
    with pytest.raises(SlideError, match=rf"{extent}.*\(960, 768\)"):
        read_content(tmp_path, make_feature(geometry)).require_on_slide(SizePx(960, 768))


def test_xml_entities_are_never_expanded(tmp_path):
    with pytest.raises(SlideError, match="never expanded"):
        read_content(
            tmp_path, '<!DOCTYPE a [<!ENTITY x "y">]><Annotations>&x;</Annotations>', "a.xml"
        )


@pytest.mark.parametrize("depth", [30, 100_000])
def test_deep_nesting_is_rejected(tmp_path, depth):
    with pytest.raises(SlideError, match="deeper"):
        read_content(tmp_path, "[" * depth + "]" * depth)


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MAX_ANNOTATION_BYTES", 10_000)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b" " * 1_000_000))
    with pytest.raises(SlideError, match="over the limit"):
        read_annotations(tmp_path / "a.json.gz")


def test_sidecar_lookup_handles_dotted_names(tmp_path):
    for name in ("case.1.GeoJSON", "case.2.svs.xml", "case.3.xml", "case.3.geojson"):
        (tmp_path / name).touch()
    assert find_annotation_file(tmp_path / "case.1.svs", tmp_path).name == "case.1.GeoJSON"
    assert find_annotation_file(tmp_path / "case.2.svs", tmp_path).name == "case.2.svs.xml"
    for name, problem in (("case.3.svs", "both"), ("case.svs", "has no")):
        with pytest.raises(SlideError, match=problem):
            find_annotation_file(tmp_path / name, tmp_path)


@given(st.lists(st.lists(st.tuples(*[st.integers(0, 12)] * 2), max_size=9), max_size=3))
def test_any_rings_give_valid_areas(tmp_path, rings):
    for area in read_content(tmp_path, {"type": "Polygon", "coordinates": rings}).areas:
        assert area.geometry.is_valid and area.geometry.area > 0


@settings(max_examples=600)
@given(
    mutate_samples(
        ASAP, IMAGESCOPE, json.dumps([make_feature(SQUARE, "Tumor"), make_feature(SQUARE)])
    )
)
def test_mutated_file_gives_valid_areas_or_slide_error(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    try:
        assert all(area.geometry.is_valid for area in read_annotations(tmp_path / "a").areas)
    except SlideError as error:
        assert str(tmp_path) in str(error)


def test_real_exports_are_parsed(real_data):
    paths = set((real_data / "annotations").iterdir())
    for name in ("qupath-0.2-list.geojson", "qupath-cells.geojson"):
        paths.remove(real_data / "annotations" / name)
        with pytest.raises(SlideError, match=r"no annotated area.* × cell"):
            read_annotations(real_data / "annotations" / name)
    result = {path.name: read_annotations(path) for path in paths}
    assert len(result) == 5
    for annotations in result.values():
        assert annotations.areas and all(area.geometry.is_valid for area in annotations.areas)
    assert {area.class_name for area in result["asap-camelyon16.xml"].areas} == {"metastasis"}
    assert result["asap-mixed-shapes.xml"].skipped
    subtracted = result["imagescope-negative-regions.xml"].areas
    assert any(part.interiors for area in subtracted for part in shapely.get_parts(area.geometry))
