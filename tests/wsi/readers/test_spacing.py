"""A slide's pixel size, and each level's scale."""

import shutil

import numpy as np
import pytest
import tifffile
import zarr

from tests.support import formats, slides
from tests.support.formats import (
    assert_slide_matches,
    downsample_by_factor,
    make_tissue,
    pad_to_tiles,
)
from wsi.errors import SlideError
from wsi.slide import Slide

SCAN = make_tissue(1300, 1100)
MARKED = {"subfiletype": 1}
NO_RESOLUTION = {"resolution": None, "resolutionunit": None}


def write_generic(path, levels):
    return formats.write_tiff_pages(
        path, (levels[0], {}), *((level, MARKED) for level in levels[1:])
    )


def write_unmarked(path, levels):
    return formats.write_tiff_pages(path, *((level, {}) for level in levels))


def write_aperio(path, levels):
    options = {"description": "Aperio Image\n|MPP = 1", "compression": "jpeg"}
    options["subsampling"] = (1, 1)
    return formats.write_tiff_pages(path, *((level, options) for level in levels))


def write_philips(path, levels):
    return formats.write_philips_tiff(path, levels, [0.001])


def write_ome(path, levels):
    first = (
        levels[0],
        {"description": formats.make_ome_xml(levels[0]), "subifds": len(levels) - 1},
    )
    return formats.write_tiff_pages(path, first, *((level, MARKED) for level in levels[1:]))


@pytest.mark.parametrize(
    "write", [write_generic, write_unmarked, write_aperio, write_philips, write_ome]
)
@pytest.mark.parametrize("pads_base", [False, True])
def test_tile_padded_levels_get_true_downsample(tmp_path, write, pads_base):
    # Padded, 1536 px over 512 and 256 px look like factors of 3 and 6, and are 4, 8 and 16.
    base = pad_to_tiles(SCAN, 255) if pads_base else SCAN
    levels = [base, *(pad_to_tiles(downsample_by_factor(base, factor)) for factor in (2, 4, 8, 16))]
    assert not assert_slide_matches(write(tmp_path / "a.tif", levels), base, levels=5)


def test_ambiguous_padded_size_gets_true_downsample(tmp_path):
    scan = make_tissue(768, 768)
    assert_slide_matches(
        write_generic(tmp_path / "a.tif", [scan, pad_to_tiles(downsample_by_factor(scan, 4))]),
        scan,
        levels=2,
    )


def test_padded_base_accepts_unpadded_levels(tmp_path):
    scan = make_tissue(1200, 1200)
    path = write_generic(
        tmp_path / "a.tif",
        [pad_to_tiles(scan, 255), downsample_by_factor(scan, 2), downsample_by_factor(scan, 4)],
    )
    assert_slide_matches(path, pad_to_tiles(scan, 255), levels=3)


def test_non_integer_downsample_is_preserved(tmp_path):
    path = write_generic(tmp_path / "a.tif", [SCAN, slides.resize_to_width(SCAN, 620)])
    assert_slide_matches(path, SCAN, levels=2)


def test_level_with_different_content_is_skipped(tmp_path):
    path = write_generic(tmp_path / "a.tif", [SCAN, formats.make_label_image()])
    assert "400×400 px does not show" in assert_slide_matches(path, SCAN)


def test_level_with_missing_tiles_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for factor in (1, 2):
            pixels = downsample_by_factor(SCAN, factor)
            streams = iter(map(slides.encode_jpeg, formats.split_into_tiles(pixels)))
            tiles = [b"" if (factor, i) == (2, 4) else s for i, s in enumerate(streams)]
            options = MARKED if factor > 1 else {}
            slides.write_tiles(
                file, lambda x, y, t=tiles: t.pop(0), *pixels.shape[1::-1], **options
            )
    assert "lacks tiles" in assert_slide_matches(tmp_path / "a.tif", SCAN)


def write_zarr(path, levels):
    formats.write_multiscale(zarr.open_group(path, mode="w", zarr_format=2), levels)
    return path


@pytest.mark.parametrize(
    "levels",
    [
        [
            (SCAN, 1),
            (pad_to_tiles(downsample_by_factor(SCAN, 2)), 2),
            (pad_to_tiles(downsample_by_factor(SCAN, 8)), 8),
        ],
        [(downsample_by_factor(SCAN, 4), 4), (downsample_by_factor(SCAN, 2), 2), (SCAN, 1)],
        [
            (SCAN, 1),
            (pad_to_tiles(downsample_by_factor(SCAN, 4)), 2),
            (downsample_by_factor(SCAN, 16), 4),
        ],
    ],
    ids=["padded", "coarsest first", "false scales"],
)
def test_zarr_levels_get_true_downsample(tmp_path, levels):
    assert_slide_matches(write_zarr(tmp_path / "a.zarr", levels), SCAN, levels=3)


def test_unwritten_zarr_level_is_skipped(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", [(SCAN, 1), (downsample_by_factor(SCAN, 2), 2)])
    for chunk in (path / "s1").glob("0*"):
        chunk.unlink()
    assert "never written" in assert_slide_matches(path, SCAN)
    shutil.rmtree(path / "s0")
    with pytest.raises(SlideError, match="lacks the level 's0'"):
        Slide(path)


@pytest.mark.parametrize(
    "description",
    [
        "Motic V1.0.0 1300x1100|AppMag = 20|MPP = 0.520000",
        "Scanner 2\nMPP=0,52|Focus = 3",
        "Scan Size = 0.68x0.57 mm\nResolution = 0.52 um\nSource = Bright Field",
    ],
)
def test_description_spacing_and_unmarked_levels_are_read(tmp_path, description):
    options = {"description": description} | NO_RESOLUTION
    thumbnail = (downsample_by_factor(SCAN, 8), options | {"tile": None})
    base, *levels = [(downsample_by_factor(SCAN, factor), options) for factor in (1, 2, 4)]
    path = formats.write_tiff_pages(tmp_path / "a.svs", base, thumbnail, *levels)
    assert not assert_slide_matches(path, SCAN, levels=3, mpp=0.52)


@pytest.mark.parametrize(
    ("unit", "um"), [("micron", 1), ("\\u00B5m", 1), ("nm", 1e-3), ("mm", 1e3)]
)
def test_imagej_units_are_converted(tmp_path, unit, um):
    # Written out, since tifffile would escape the backslash.
    options = {"description": f"ImageJ=1.54f\nunit={unit}\n", "metadata": None}
    options |= {"resolution": (2 * um, 2 * um), "resolutionunit": "NONE"}
    tifffile.imwrite(tmp_path / "a.tif", SCAN, **options)
    assert_slide_matches(tmp_path / "a.tif", SCAN, mpp=0.5)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("Aperio Image\n|MPP = 0.25", r"two pixel sizes, 0\.25 .* 1 "),
        (formats.make_ome_xml(np.empty((2200, 2600))), "for an image of 2600×2200"),
    ],
    ids=["description and tags", "OME-XML of a larger image"],
)
def test_contradictory_spacing_requires_mpp(tmp_path, description, cause):
    path = formats.write_tiff_pages(tmp_path / "a.tif", (SCAN, {"description": description}))
    with pytest.raises(SlideError, match=rf"{cause}.*--mpp"):
        Slide(path)
    assert_slide_matches(path, SCAN, mpp=0.5, requested_mpp=0.5)


def test_ome_xml_overrides_tags_and_accepts_unlisted_levels(tmp_path):
    first = (
        SCAN,
        {"description": formats.make_ome_xml(SCAN)} | slides.make_resolution_options(2.54),
    )
    path = formats.write_tiff_pages(
        tmp_path / "a.ome.tif", first, (downsample_by_factor(SCAN, 4), MARKED)
    )
    assert "2.54 in its tags" in assert_slide_matches(path, SCAN, levels=2)
