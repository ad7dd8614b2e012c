"""HALO, NDPA and mask annotations, annotation file lookup, and unsupported formats."""

import math
from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from shapely import box

from tests.support.slides import make_background, make_section, write_tiff
from wsi.annotations import find_annotation_file, is_mask_name, masks, read_annotations
from wsi.errors import SlideError
from wsi.slide import Slide

WIDTH, HEIGHT = 960, 768
ANNOTATED_BOX = box(96, 48, 480, 240)
HALO = """<Annotations><Annotation Name="Tumor"><Regions>
<Region Type="Rectangle" NegativeROA="0"><Vertices><V X="0" Y="0"/><V X="100" Y="100"/>
</Vertices></Region>
<Region Type="Polygon" NegativeROA="1"><Vertices><V X="10" Y="10"/><V X="30" Y="10"/>
<V X="10" Y="20"/></Vertices></Region>
<Region Type="Ellipse"><Vertices><V X="200" Y="0"/><V X="240" Y="20"/></Vertices></Region>
<Region Type="Polygon" HasEndcaps="1"><Vertices><V X="0" Y="0"/><V X="9" Y="0"/><V X="9" Y="9"/>
</Vertices></Region>
<Region Type="Pin"><Vertices><V X="5" Y="5"/></Vertices></Region>
</Regions></Annotation></Annotations>"""


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    with Slide(
        write_tiff(tmp_path_factory.mktemp("slide") / "a.tiff", make_background(WIDTH, HEIGHT))
    ) as open_slide:
        yield open_slide


def test_halo_regions_are_parsed(tmp_path):
    (tmp_path / "a.annotations").write_text(HALO)
    result = read_annotations(tmp_path / "a.annotations")
    assert [area.class_name for area in result.areas] == ["Tumor", "Tumor"]
    assert [a.geometry.area for a in result.areas] == pytest.approx([9900, math.pi * 200], rel=0.01)
    assert result.skipped == {"line": 1, "pin": 1}


def write_ndpa(path, center_nm=(0, 0), nm_per_px=(1000, 1000)):
    def format_position(*px):
        x, y = (np.subtract(px, (WIDTH / 2, HEIGHT / 2)) * nm_per_px + center_nm).round()
        return f"<x>{x:.0f}</x><y>{y:.0f}</y>"

    points = "".join(
        f"<point>{format_position(*corner)}</point>" for corner in ANNOTATED_BOX.exterior.coords
    )
    annotations = [
        ("Tumor", "freehand", f"<closed>1</closed><pointlist>{points}</pointlist>"),
        ("", "circle", f"{format_position(700, 600)}<radius>10000</radius>"),
        ("", "freehand", f"<closed>0</closed><pointlist>{points}</pointlist>"),
        ("", "pin", format_position(1, 1)),
    ]
    views = "".join(
        f"<ndpviewstate><title>{title}</title><x>5</x><y>5</y>"
        f'<annotation type="{kind}">{body}</annotation></ndpviewstate>'
        for title, kind, body in annotations
    )
    path.write_text(f"<annotations>{views}</annotations>")
    return path


@pytest.mark.parametrize("mpp_override", [None, 2])
def test_ndpa_uses_declared_offset_and_spacing(tmp_path, mpp_override):
    center_nm = (7_000_000, -900_000)
    tags = [(65422, "i", 1, center_nm[0]), (65423, "i", 1, center_nm[1])]
    path = write_tiff(
        tmp_path / "a.tiff", make_background(WIDTH, HEIGHT), (0.5, 0.4), extratags=tags
    )
    with Slide(path, mpp_override) as slide:
        result = read_annotations(write_ndpa(tmp_path / "a.ndpa", center_nm, (500, 400)), slide)
    assert [area.class_name for area in result.areas] == ["Tumor", None]
    bounds = [area.geometry.bounds for area in result.areas]
    assert np.allclose(bounds, [ANNOTATED_BOX.bounds, (680, 575, 720, 625)])
    assert result.skipped == {"line": 1, "pin": 1} and len(result.notes) == 1


def test_ndpa_without_offset_adds_note(tmp_path, slide):
    result = read_annotations(write_ndpa(tmp_path / "a.ndpa"), slide)
    assert (
        result.areas[0].geometry.equals(ANNOTATED_BOX) and "as if at the centre" in result.notes[0]
    )


def make_mask(downsample=1, value=255, dtype=np.uint8):
    pixels = np.zeros((HEIGHT, WIDTH), dtype)
    pixels[48:240, 96:480] = value
    return pixels[::downsample, ::downsample]


def save_mask(path, pixels, **options):
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path)
    else:
        tifffile.imwrite(path, pixels, **options)
    return path


def make_color_mask(*channels):
    return np.dstack([make_mask(4, value) for value in channels])


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("a.png", make_mask(), {}),
        ("a.png", make_mask(8, 1), {}),
        ("a.png", make_mask(4, True, bool), {}),
        ("a.png", make_mask(4, 65535, np.uint16), {}),
        ("a.png", make_color_mask(255, 255, 255), {}),
        ("a.png", make_color_mask(200, 0, 0), {}),
        ("a.png", make_color_mask(0, 0, 0, 255), {}),
        ("a.tif", make_mask(), {"tile": (256, 256), "compression": "lzw"}),
        ("a.tif", make_mask(4, True, bool), {}),
        ("a.tif", make_mask(4, 1, np.float32), {"rowsperstrip": 7}),
        ("a.tif", make_color_mask(0, 9, 0).transpose(2, 0, 1), {"photometric": "rgb"}),
    ],
)
def test_binary_mask_has_no_class(tmp_path, slide, name, pixels, options):
    [area] = read_annotations(save_mask(tmp_path / name, pixels, **options), slide).areas
    assert area.geometry.equals(ANNOTATED_BOX) and area.names == ()


def test_mask_values_become_classes(tmp_path, slide):
    pixels = make_mask(4, 1)
    pixels[20:30, 30:40] = 2
    image = Image.fromarray(pixels)
    image.putpalette([255, 255, 255, 0, 200, 0, 200, 0, 0])
    image.save(tmp_path / "a.png")
    result = {a.class_name: a.geometry for a in read_annotations(tmp_path / "a.png", slide).areas}
    assert result["2"].equals(box(120, 80, 160, 120)) and result["1"].equals(
        ANNOTATED_BOX - result["2"]
    )
    # Another slide of that cohort may hold only one of the classes.
    [single] = read_annotations(save_mask(tmp_path / "b.png", make_mask(4, 2)), slide).areas
    assert single.class_name == "2"


@pytest.mark.parametrize("size", [(138, 110), (137, 109), (500, 400)])
def test_rounded_mask_size_aligns_within_one_pixel(tmp_path, slide, size):
    Image.fromarray(make_mask()).resize(size, Image.Resampling.NEAREST).save(tmp_path / "a.png")
    [area] = read_annotations(tmp_path / "a.png", slide).areas
    assert np.allclose(area.geometry.bounds, ANNOTATED_BOX.bounds, atol=WIDTH / size[0])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_large_mask_is_subsampled(tmp_path, slide, monkeypatch, name):
    monkeypatch.setattr(masks, "MAX_TRACED_PIXELS", WIDTH * HEIGHT // 9)
    pixels = make_mask()
    pixels[301, 301] = 255  # between the samples
    [area] = read_annotations(save_mask(tmp_path / name, pixels, tile=(64, 64)), slide).areas
    assert area.geometry.equals(ANNOTATED_BOX)


def test_blank_mask_has_no_area(tmp_path, slide):
    with pytest.raises(SlideError, match="it is blank"):
        read_annotations(save_mask(tmp_path / "a.png", make_mask(4, 0)), slide).require_on_slide(
            slide.size
        )


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("a.png", make_mask()[:500], "960 × 500 px, but the slide is 960 × 768"),
        ("a.png", make_mask().T, "shrunk evenly"),
        ("a.png", make_mask().repeat(2, 0).repeat(2, 1), "shrunk evenly"),
        ("a.png", make_section(), "several colours"),
        ("a.png", make_section()[..., 1], "shades"),
        ("a.tif", make_mask(4, 0.7, np.float32), "heatmap"),
        ("a.tif", np.stack([make_mask(4)] * 2), "stack"),
    ],
)
def test_invalid_mask_is_rejected(tmp_path, slide, name, pixels, cause):
    with pytest.raises(SlideError, match=cause):
        read_annotations(save_mask(tmp_path / name, pixels), slide)


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_DECODED_PIXELS", "in one piece"), ("MAX_BORDER_PX", "speckled")]
)
def test_mask_limits_are_enforced(tmp_path, slide, monkeypatch, limit, cause):
    monkeypatch.setattr(masks, limit, 100)
    with pytest.raises(SlideError, match=cause):
        read_annotations(save_mask(tmp_path / "a.png", make_mask()), slide)


@settings(max_examples=150)
@given(st.sampled_from(["a.png", "a.tif", "a.ndpa"]), st.integers(0, 999), st.integers(0, 255))
def test_corrupt_file_gives_valid_areas_or_slide_error(tmp_path, slide, name, offset, byte):
    path = tmp_path / name
    intact = (
        write_ndpa(path) if name == "a.ndpa" else save_mask(path, make_mask(16), compression="lzw")
    )
    content = bytearray(intact.read_bytes())
    content[offset % len(content)] = byte
    path.write_bytes(content)
    try:
        assert shapely.is_valid([a.geometry for a in read_annotations(path, slide).areas]).all()
    except SlideError as error:
        assert str(path) in str(error)


def test_masks_and_ndpa_require_slide(tmp_path):
    for path in (write_ndpa(tmp_path / "a.ndpa"), save_mask(tmp_path / "a.png", make_mask(4))):
        with pytest.raises(SlideError, match="can only be placed on a slide"):
            read_annotations(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xac\xed\x00\x05t", "QuPath's own data file"),
        (b"PK\x03\x04\x14", "ZIP archive"),
        (b"Iout\x00\xe4", "ImageJ"),
        (b"\xff\xd8\xff\xe0", "JPEG"),
        (b"SQLite format 3", "database"),
        (b"x,y\n1,2\n", "format that is not read"),
        (b'{"images": [], "annotations": []}', "JSON, but not GeoJSON"),
        (b'[{"annotation": {"elements": []}}]', "JSON, but not GeoJSON"),
        (b"<session><image/></session>", "XML of another kind.*HALO, NDPA"),
        (b"<annotations><image><polygon/></image></annotations>", "XML of another kind"),
        (b"<Annotations><Annotation><Point/></Annotation></Annotations>", "XML of another kind"),
        (b"\n", "is empty"),
    ],
)
def test_unsupported_format_is_named_in_error(tmp_path, content, cause):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(SlideError, match=cause):
        read_annotations(tmp_path / "a")


@pytest.mark.parametrize(
    "name", ["a.ndpi.ndpa", "a.ndpa", "a.annotations", "a-mask.png", "a_mask.png", "A_Mask.TIF"]
)
def test_sidecar_file_is_found_for_all_formats(tmp_path, name):
    for file_name in ("a.ndpi", "a.png", "aa_mask.png", name):
        (tmp_path / file_name).touch()
    assert find_annotation_file(tmp_path / "a.ndpi", tmp_path).name == name


def test_lookup_follows_name_priority(tmp_path):
    for name in ("a.png", "b.xml", "b_mask.tif", "c.geojson", "c.ndpi.ndpa"):
        (tmp_path / name).touch()
    assert find_annotation_file(Path("elsewhere/a.ndpi"), tmp_path).name == "a.png"
    assert find_annotation_file(tmp_path / "b.ndpi", tmp_path).name == "b.xml"
    for name, problem in (("a.ndpi", "has no"), ("c.ndpi", "both")):
        with pytest.raises(SlideError, match=problem):
            find_annotation_file(tmp_path / name, tmp_path)


def test_is_mask_name_matches_mask_suffixes():
    names = ["a_mask.tif", "a-MASK.png", "a.mask.ome.tiff", "damask.tif", "a_mask.svs", "a.png"]
    assert [is_mask_name(Path(name)) for name in names] == [True] * 3 + [False] * 3
