"""Files that hold several images."""

import itertools
import shutil

import numpy as np
import pytest
import shapely
import tifffile

from tests.support import formats, slides
from tests.support.formats import (
    assert_slide_matches,
    downsample_by_factor,
    make_label_image,
    make_tissue,
    measure_max_level_error,
)
from wsi.errors import SlideError
from wsi.slide import Slide, read_thumbnail

SCAN, OTHER = make_tissue(), make_tissue(600, 900, seed=1)
MACRO = slides.paint_box(slides.make_background(900, 300), (400, 100, 500, 200))


@pytest.fixture(params=["a.ome.tif", "a.zarr"])
def write(request, tmp_path):
    writer = (
        formats.write_multi_image_ome_zarr
        if "zarr" in request.param
        else formats.write_multi_image_ome_tiff
    )
    return lambda *images: writer(tmp_path / request.param, images)


def assert_has_scenes(path, scans):
    with Slide(path) as slide:
        scenes = slide.reader.scenes
        assert [scene.size for scene in scenes] == [scan.shape[1::-1] for scan in scans]
        for scene, scan in zip(scenes, scans, strict=True):
            assert measure_max_level_error(slide, scan, scene.origin) < 2
        boxes = [shapely.box(*s.origin, *np.add(s.origin, s.size)) for s in scenes]
        pairs = itertools.combinations(boxes, 2)
        assert min(a.distance(b) for a, b in pairs) * slide.spacing.x >= 1000
        assert f"{len(scans)} scans" in slide.reader.notes[0]
        return scenes


def test_scans_are_arranged_with_white_gaps(write):
    path = write(
        ("left", SCAN, 1, [2, 4]), ("label", make_label_image(), 1, []), ("right", OTHER, 1, [4])
    )
    left, right = assert_has_scenes(path, [SCAN, OTHER])
    assert (left.name, right.name) == ("left", "right")
    image = read_thumbnail(Slide(path), 4).pixels
    assert (image[:, 1100 // 4 : right.origin.x // 4] == 255).all()
    assert (image[700 // 4 :, : 1100 // 4] == 255).all()


def test_many_scans_wrap_into_rows_with_unique_names(tmp_path):
    scans = [make_tissue(2400, 64, seed) for seed in range(30)]
    path = formats.write_multi_image_ome_tiff(
        tmp_path / "a.ome.tif", [("core", s, 4, []) for s in scans]
    )
    scenes = assert_has_scenes(path, scans)
    assert len({scene.name for scene in scenes}) == 30 and scenes[-1].origin.y > 0


@pytest.mark.parametrize(
    "others",
    [
        [("label", make_label_image(), 2.2, [2]),
         ("overview", downsample_by_factor(SCAN, 2), 2, [])],
        [("Macro Image", MACRO, 1, [])],
        [("case.vsi - overview", make_tissue(1200, 800, 2), 2, [])],
        [("Etikett", make_label_image(), 1, [2])],
        [("Etikett", make_label_image(), 0.25, [])],
        [("Etikett", make_label_image(1200, 1200), 1, [])],
        [("Etikett", make_label_image(), None, [])],
        [("Übersicht", MACRO, 16, [])],
        [("Series 2", make_label_image(), None, []), ("Series 3", MACRO, None, [])],
        [("series 0", downsample_by_factor(SCAN, 8), 1, [])],
    ],
    ids=[
        "named", "named, false size", "named in a phrase", "false size", "finer", "larger",
        "no size", "coarse", "bfconvert", "thumbnail",
    ],
)  # fmt: skip
def test_leading_photographs_are_skipped(write, others):
    path = write(*others, ("10x", SCAN, 1, [2]))
    assert_slide_matches(path, SCAN, levels=2)
    assert Slide(path).reader.scenes == []


def test_heuristically_skipped_image_is_noted(write):
    assert "'Bild 1'" in assert_slide_matches(
        write(("Bild 1", MACRO, 16, []), ("", SCAN, 1, [])), SCAN
    )


def test_blank_scan_is_preferred_to_macro_image(write):
    blank = slides.make_background(1100, 700)
    assert_slide_matches(write(("1", MACRO, 16, []), ("2", blank, 1, [])), blank)


def test_keyword_in_file_name_does_not_hide_scans(write):
    images = ("label-study.czi #1", SCAN, 1, []), ("label-study.czi #2", OTHER, 1, [])
    assert_has_scenes(write(*images), [SCAN, OTHER])


@pytest.mark.parametrize("spacings", [(1, 2, 4), (1, 1, 1), (1, None, None)])
def test_levels_stored_as_images_join_pyramid(write, spacings):
    images = [
        (f"#{k}", downsample_by_factor(SCAN, 2**k), mpp, []) for k, mpp in enumerate(spacings)
    ]
    assert_slide_matches(write(*images), SCAN, levels=3)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([("20x", SCAN, 0.5, []), ("40x", OTHER, 0.25, [])], "several images.*'20x'.*'40x'"),
        ([("10x", SCAN, 1, []), ("5x", downsample_by_factor(OTHER, 2), 2, [])], "several images"),
        ([("a", SCAN, None, []), ("b", OTHER, None, [])], "several images"),
        ([("a", MACRO, 1, []), ("b", SCAN, 1, [2])], "several images"),
        ([("macro image", MACRO, 1, [])], "only a label"),
    ],
    ids=["two objectives", "a coarse scan", "no sizes", "macro or scan", "no scan"],
)
def test_ambiguous_or_incompatible_images_are_rejected(write, images, cause):
    with pytest.raises(SlideError, match=cause):
        Slide(write(*images), 1)


def test_zarr_with_missing_image_is_rejected(tmp_path):
    images = [("a", SCAN, 1, []), ("b", OTHER, 1, []), ("c", OTHER, 1, [])]
    shutil.rmtree(formats.write_multi_image_ome_zarr(tmp_path / "a.zarr", images) / "1")
    with pytest.raises(SlideError, match="lacks the image '1'"):
        Slide(tmp_path / "a.zarr")


@pytest.mark.parametrize("flag", [0, 1], ids=["unmarked levels", "marked levels"])
def test_generic_tiff_pages_become_scenes(tmp_path, flag):
    contents = [
        (downsample_by_factor(s, k), {"subfiletype": flag * (k > 1)})
        for s in (SCAN, OTHER)
        for k in (1, 2)
    ]
    path = formats.write_tiff_pages(tmp_path / "a.tif", *contents, (MACRO, {"tile": None}))
    assert_has_scenes(path, [SCAN, OTHER])
    assert len(Slide(path).reader.level_sizes) == 2


@pytest.mark.parametrize("options", [{"tile": None}, {"description": "Macro"}])
def test_photograph_on_first_page_is_skipped(tmp_path, options):
    assert_slide_matches(
        formats.write_tiff_pages(tmp_path / "a.tif", (MACRO, options), (SCAN, {})), SCAN
    )


def test_trailing_levels_are_matched_to_scans(tmp_path):
    scans = [SCAN, make_tissue(seed=3)]
    levels = [(downsample_by_factor(scan, 2), {"subfiletype": 1}) for scan in scans]
    assert_has_scenes(
        formats.write_tiff_pages(tmp_path / "a.tif", *((s, {}) for s in scans), *levels), scans
    )


def test_qptiff_levels_after_thumbnail_are_read(tmp_path):
    def make_page(pixels, kind, **options):
        text = f"<PerkinElmer-QPI-ImageDescription><ImageType>{kind}</ImageType>"
        return pixels, {"description": text, "software": "PerkinElmer-QPI"} | options

    path = formats.write_tiff_pages(
        tmp_path / "a.qptiff",
        make_page(SCAN, "FullResolution"),
        make_page(downsample_by_factor(SCAN, 5), "Thumbnail", tile=None),
        *(
            make_page(downsample_by_factor(SCAN, k), "ReducedResolution", subfiletype=1)
            for k in (2, 4, 8)
        ),
        make_page(MACRO, "Overview"),
    )
    assert not assert_slide_matches(path, SCAN, levels=4)


def test_equal_pages_are_stack_and_different_pages_are_scenes(tmp_path):
    with pytest.raises(SlideError, match="stack"):
        Slide(formats.write_tiff_pages(tmp_path / "a.tif", (SCAN, {}), (SCAN - 2, {})))
    second = make_tissue(seed=3)
    assert_has_scenes(
        formats.write_tiff_pages(tmp_path / "b.tif", (SCAN, {}), (second, {})), [SCAN, second]
    )


def test_leica_scans_retain_positions_and_set_qupath_origin(tmp_path):
    scans = [(SCAN, (256, 512), 1), (OTHER, (2560, 256), 1)]
    with Slide(formats.write_leica_scn(tmp_path / "a.scn", scans)) as slide:
        assert all(
            measure_max_level_error(slide, pixels, origin) < 2 for pixels, origin, _ in scans
        )
        assert slide.reader.qupath_origin == (256, 256) and "2 scans" in slide.reader.notes[0]


def write_channel_files(directory, names):
    blocks = "".join(
        f'<TiffData FirstC="{c}" IFD="0"><UUID FileName="{name}">urn:uuid:{c}</UUID></TiffData>'
        for c, name in enumerate(names)
    )
    for c, name in enumerate(names):
        xml = formats.make_ome_xml(SCAN, blocks, f"urn:uuid:{c}")
        tifffile.imwrite(directory / name, SCAN[..., c], description=xml, metadata=None)
    return [directory / name for name in names]


def test_ome_file_per_channel_requires_all_files(tmp_path):
    red, green, blue = write_channel_files(tmp_path, ["r.ome.tif", "g.ome.tif", "b.ome.tif"])
    assert_slide_matches(red, SCAN)
    with pytest.raises(SlideError, match=r"some channels of the slide 'r\.ome\.tif'"):
        Slide(green)
    blue.unlink()
    with pytest.raises(SlideError, match=r"needs 'b\.ome\.tif' beside it"):
        Slide(red)


def test_ome_companion_set_reads_image_per_file(tmp_path):
    scans = {"a.ome.tif": (SCAN, 1), "b.ome.tif": (OTHER, 0.5)}
    images = ""
    for name, (pixels, mpp) in scans.items():
        block = f'<TiffData><UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        xml = formats.make_ome_xml(pixels, block).replace('="1" PhysicalSizeY="1"', f'="{mpp}"')
        images += xml[xml.index("<Image>") : -len("</OME>")]
        pointer = f'<OME UUID="urn:uuid:{name}"><BinaryOnly MetadataFile="all.ome"/></OME>'
        tifffile.imwrite(tmp_path / name, pixels, description=pointer, metadata=None)
    (tmp_path / "all.ome").write_text(f"<OME>{images}</OME>")
    for name, (pixels, mpp) in scans.items():
        assert "in other files" in assert_slide_matches(tmp_path / name, pixels, mpp=mpp)
