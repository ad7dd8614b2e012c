"""Each format's origin, on slides whose scanned area starts at an offset."""

import json

import openslide
import pytest
import shapely
import tifffile

from tests.support import formats, slides
from tests.support.outputs import read_features
from tests.support.slides import make_feature, write_geojson
from wsi.annotations import read_annotations
from wsi.errors import SlideError
from wsi.geometry import PointPx, SizePx, SlideExtent
from wsi.slide import Slide

SQUARE = shapely.box(0, 0, 100, 100)
SCANNED = SlideExtent(SizePx(2000, 2000), PointPx(600, 300), PointPx(600, 300))
SPARSE = SlideExtent(SizePx(2000, 2000), PointPx(0, 0), PointPx(512, 256))
HALO = """<Annotations><Annotation Name="Tumor"><Regions><Region Type="Rectangle"><Vertices>
<V X="0" Y="0"/><V X="100" Y="100"/></Vertices></Region></Regions></Annotation></Annotations>"""
FEATURES = {"type": "FeatureCollection", "features": [make_feature(SQUARE)]}


@pytest.mark.parametrize(
    ("content", "extent", "expected", "note"),
    [
        (HALO, SCANNED, (512, 256), None),
        (HALO, SPARSE, (0, 0), None),
        (HALO.replace("<V ", "<Vertex "), SCANNED, (0, 0), "ImageScope may measure"),
        ("roi_name,x_base,y_base\na,0,0\na,9,0\na,9,9", SCANNED, (0, 0), "(600, 300)"),
        (FEATURES, SCANNED, (600, 300), None),
        (FEATURES | {"origin_px": [0, 0]}, SCANNED, (0, 0), None),
        (FEATURES | {"origin_px": [7, 7]}, SCANNED, (600, 300), "declares the origin_px [7, 7]"),
        (FEATURES, SPARSE, (0, 0), 'add "origin_px": [512, 256]'),
        (FEATURES | {"origin_px": [512, 256]}, SPARSE, (512, 256), None),
    ],
)
def test_coordinates_are_translated_by_format(tmp_path, content, extent, expected, note):
    (path := tmp_path / "a.xml").write_text(
        content if isinstance(content, str) else json.dumps(content)
    )
    annotations = read_annotations(path, extent)
    assert annotations.areas[0].geometry.bounds[:2] == expected
    assert [note in text for text in annotations.notes] == ([True] if note else [])


def test_invalid_origin_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(FEATURES | {"origin_px": [1]}))
    with pytest.raises(SlideError, match=r"origin_px must be \[x, y\]"):
        read_annotations(tmp_path / "a.json", SPARSE)


def test_halo_uses_bounds_of_slide(tmp_path):
    (tmp_path / "a.annotations").write_text(HALO)
    scans = [(slides.make_section(), (512, 256), 1)]
    with Slide(formats.write_leica_scn(tmp_path / "a.scn", scans)) as slide:
        [area] = read_annotations(tmp_path / "a.annotations", slide).areas
    assert area.geometry.bounds == (512, 256, 612, 356)


@pytest.mark.parametrize("origin", [(512, 256), (0, 256), (0, 0)])
def test_sparse_origin_equals_openslide_bounds(tmp_path, origin):
    tile = slides.encode_jpeg(slides.make_background(256, 256, slides.PINK))
    with tifffile.TiffWriter(path := tmp_path / "a.tiff") as file:
        slides.write_tiles(
            file, lambda x, y: tile if x >= origin[0] and y >= origin[1] else b"", 1000, 700
        )
    with Slide(path) as slide, openslide.OpenSlide(path) as reference:
        bounds = tuple(int(reference.properties.get(f"openslide.bounds-{a}", 0)) for a in "xy")
        assert (slide.reader.sparse_origin or (0, 0)) == bounds == origin


def test_sparse_slide_is_exported_in_both_frames(run, tmp_path):
    path = slides.write_sparse_tiff(tmp_path / "a.tiff", slides.make_section(1024, 768))
    [result] = run(path, tmp_path / "out")
    assert any("qupath-0.8/" in warning for warning in result.finished_summary.warnings)
    expected = [region.polygon for region in result.regions]
    for directory, origin in (("", [0, 0]), ("qupath-0.8", [256, 256])):
        for name in ("tiles", "hotspots", "regions"):
            exported = result.directory / directory / f"{name}.geojson"
            assert json.loads(exported.read_text())["origin_px"] == origin
        # QuPath's own export retains the features' metadata, but not the collection's members.
        reexported = write_geojson(tmp_path / "a.geojson", *read_features(exported))
        with Slide(path) as slide:
            annotations = read_annotations(reexported, slide)
        assert shapely.equals([area.geometry for area in annotations.areas], expected).all()
        assert not annotations.notes
