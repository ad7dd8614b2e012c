"""Annotation semantics: skipped objects, class names, and subtraction of overlaps."""

import json

import pytest
import shapely
from shapely import box

from tests.support.slides import make_feature
from wsi.annotations import read_annotations
from wsi.errors import SlideError
from wsi.geometry import SizePx

OUTER, MIDDLE, INNER = box(0, 0, 100, 100), box(20, 20, 80, 80), box(40, 40, 60, 60)


def read_content(tmp_path, content):
    text = content if isinstance(content, str) else json.dumps(content)
    (tmp_path / "a").write_text(text, encoding="utf-8")
    return read_annotations(tmp_path / "a")


def make_feature_with_properties(geometry, **properties):
    return make_feature(geometry) | {"properties": properties}


def get_class_areas(annotations):
    return [(area.class_name, area.geometry.area) for area in annotations.areas]


def format_vertices(tag, geometry):
    return "".join(f'<{tag} X="{x}" Y="{y}"/>' for x, y in geometry.exterior.coords)


def make_asap_xml(*shapes, groups="", name="Annotation 1"):
    annotations = "".join(
        f'<Annotation Name="{name}" Type="Polygon" PartOfGroup="{group}">'
        f"<Coordinates>{format_vertices('Coordinate', geometry)}</Coordinates></Annotation>"
        for group, geometry in shapes
    )
    return (
        f"<ASAP_Annotations><Annotations>{annotations}</Annotations>"
        f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP_Annotations>"
    )


def make_region_xml(geometry, options="", attribute=""):
    return (
        f'<Region Type="0" {options}><Attributes><Attribute Name="1" Value="{attribute}"/>'
        f"</Attributes><Vertices>{format_vertices('Vertex', geometry)}</Vertices></Region>"
    )


def make_imagescope_xml(*regions, layer="", heading="Description"):
    return (
        f'<Annotations><Annotation Name="{layer}"><Attributes><Attribute Name="{heading}" '
        f'Value=""/></Attributes><Regions>{"".join(regions)}</Regions></Annotation></Annotations>'
    )


@pytest.mark.parametrize(
    ("detection", "kind"),
    [
        (
            make_feature_with_properties(INNER, objectType="tile", classification="Malignant"),
            "tile",
        ),
        (make_feature_with_properties(INNER, objectType="detection"), "detection"),
        (make_feature_with_properties(INNER, object_type="cell"), "cell"),
        (make_feature(INNER, "Tumor") | {"id": "PathDetectionObject"}, "detection"),
        (make_feature(INNER, "Ignore*") | {"id": "PathTileObject"}, "tile"),
        (make_feature(INNER) | {"nucleusGeometry": make_feature(INNER)["geometry"]}, "cell"),
    ],
)
def test_detections_are_skipped(tmp_path, detection, kind):
    result = read_content(tmp_path, [detection, make_feature(OUTER, "Benign"), detection])
    assert get_class_areas(result) == [("Benign", 10_000)]
    assert result.notes == [f"Skipped in a, for being no annotation: 2 × {kind}."]
    with pytest.raises(SlideError, match=f"no annotated area.*1 × {kind}"):
        read_content(tmp_path, [detection])


def test_nested_objects_are_read_and_tma_cores_are_frames(tmp_path):
    cell = make_feature_with_properties(INNER, objectType="cell")
    tumour = make_feature_with_properties(MIDDLE, classification="Tumor", childObjects=[cell])
    core = make_feature_with_properties(
        OUTER, objectType="tmaCore", name="A-1", childObjects=[tumour]
    )
    missing = make_feature_with_properties(OUTER, object_type="tma_core", isMissing=True)
    root = {
        "type": "Feature",
        "properties": {"objectType": "root", "childObjects": [core, missing]},
    }
    result = read_content(tmp_path, root)
    assert [(a.class_name, a.is_frame) for a in result.areas] == [("A-1", True), ("Tumor", False)]
    assert result.skipped == {"cell": 1, "missing TMA core": 1}


@pytest.mark.parametrize(
    ("properties", "names"),
    [
        ({"classification": "{'name': 'Tumor', 'color': [200, 0, 0]}"}, ("Tumor",)),
        ({"classification": "{'color': array([1, 2], dtype=int32), 'name': 'Fat'}"}, ("Fat",)),
        ({"classification": '{"names": ["Tumor", "DCIS"], "x": null}'}, ("Tumor: DCIS",)),
        ({"classification": ["Tumor", "DCIS"]}, ("Tumor: DCIS",)),
        ({"classification": float("nan")}, ()),
        ({"name": " Tumor "}, ("Tumor",)),
        ({"name": "Tumor", "classification": {"name": "Necrosis"}}, ("Necrosis",)),
    ],
)
def test_qupath_class_name_is_parsed(tmp_path, properties, names):
    assert (
        read_content(tmp_path, make_feature_with_properties(OUTER, **properties)).areas[0].names
        == names
    )


@pytest.mark.parametrize("text", ["{'name': 'Tumor'", "{'name': open('x', 'w')}", "{" * 999])
def test_non_literal_classification_is_rejected(tmp_path, text):
    with pytest.raises(SlideError, match="not a valid annotation file"):
        read_content(tmp_path, make_feature_with_properties(OUTER, classification=text))


@pytest.mark.parametrize("name", ["Ignore*", "Artefact*", "Tumor: Fold*", "Ignore*: Fold"])
def test_starred_class_is_subtracted_and_listed(tmp_path, name):
    result = read_content(tmp_path, [make_feature(INNER, name), make_feature(OUTER, "Tumor")])
    assert get_class_areas(result) == [("Tumor", 9600)]
    assert [geometry.equals(INNER) for geometry in result.ignored] == [True]
    with pytest.raises(SlideError, match="mark what to ignore"):
        read_content(tmp_path, [make_feature(INNER, name)]).require_on_slide(SizePx(100, 100))


def test_starred_class_is_subtracted_across_layers(tmp_path):
    layers = make_imagescope_xml(make_region_xml(OUTER), layer="Tumor") + make_imagescope_xml(
        make_region_xml(INNER), layer="Fold*"
    )
    result = read_content(tmp_path, layers.replace("</Annotations><Annotations>", ""))
    assert get_class_areas(result) == [("Tumor", 9600)]


def test_region_class_is_frame_and_subtracts_nothing(tmp_path):
    result = read_content(tmp_path, [make_feature(OUTER, "Region*"), make_feature(INNER, "Stroma")])
    assert get_class_areas(result) == [("Region*", 10_000), ("Stroma", 400)]
    assert [area.is_frame for area in result.areas] == [True, False] and not result.ignored


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (make_imagescope_xml(make_region_xml(OUTER, attribute="Benign")), ("Benign",)),
        (
            make_imagescope_xml(make_region_xml(OUTER, 'Text="DCIS"'), layer="Layer 1"),
            ("DCIS", "Layer 1"),
        ),
        (
            make_imagescope_xml(make_region_xml(OUTER, 'Text="7"', "IDC"), layer="Tumor"),
            ("IDC", "7", "Tumor"),
        ),
        (make_imagescope_xml(make_region_xml(OUTER), heading="Stroma"), ("Stroma",)),
        (make_asap_xml(("None", OUTER), name="Tumor"), ("Tumor",)),
        (
            make_asap_xml(("G2", OUTER), groups='<Group Name="G2" PartOfGroup="Tumor"/>'),
            ("G2", "Tumor"),
        ),
        (
            make_asap_xml(("Loop", OUTER), groups='<Group Name="Loop" PartOfGroup="Loop"/>'),
            ("Loop",),
        ),
        (make_asap_xml(("None", OUTER)), ()),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else "",
)
def test_xml_names_are_ordered_by_specificity(tmp_path, text, names):
    [area] = read_content(tmp_path, text).areas
    assert area.names == names and area.class_name == next(iter(names), None)


@pytest.mark.parametrize("normal", [box(70, 20, 130, 80), box(40, -50, 300, 150), INNER])
def test_camelyon17_normal_is_subtracted_and_retained(tmp_path, normal):
    metastasis, retained = read_content(
        tmp_path, make_asap_xml(("metastases", OUTER), ("normal", normal))
    ).areas
    assert metastasis.geometry.equals(OUTER - normal)
    assert retained.class_name == "normal" and retained.geometry.equals(normal)


def test_metastasis_inside_normal_is_retained(tmp_path):
    result = read_content(tmp_path, make_asap_xml(("normal", OUTER), ("metastases", INNER)))
    assert get_class_areas(result) == [("normal", 10_000), ("metastases", 400)]


@pytest.mark.parametrize("island", [INNER, box(40, 40, 90, 60)], ids=["inside", "over the edge"])
@pytest.mark.parametrize("program", ["ASAP", "ImageScope"])
def test_island_in_hole_retains_nested_hole(tmp_path, program, island):
    inner_hole = box(45, 45, 50, 50)
    shapes = [(True, inner_hole), (False, island), (False, OUTER), (True, MIDDLE)]
    if program == "ASAP":
        text = make_asap_xml(
            *[("Exclusion" if is_hole else "Tumor", shape) for is_hole, shape in shapes]
        )
    else:
        text = make_imagescope_xml(
            *[make_region_xml(shape, f'NegativeROA="{hole:d}"') for hole, shape in shapes]
        )
    result = shapely.union_all([area.geometry for area in read_content(tmp_path, text).areas])
    assert result.equals((OUTER - MIDDLE) | (island - inner_hole))
