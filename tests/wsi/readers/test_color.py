"""Color decoding follows the stored samples, even if the metadata is wrong."""

import numpy as np
import pytest
import tifffile
import zarr
from PIL import ExifTags, Image

from tests.support import formats, slides
from tests.support.formats import (
    assert_slide_matches,
    downsample_by_factor,
    encode_jpeg_stream,
    make_tissue,
)
from wsi.errors import SlideError
from wsi.slide import Slide

SCAN = make_tissue(760, 500)
PHOTOMETRIC = {"RGB": 2, "YCbCr": 6}


def write_jpeg_tiff(path, encode, tag, **options):
    tiles = [encode(tile) for tile in formats.split_into_tiles(SCAN)]
    with tifffile.TiffWriter(path) as file:
        slides.write_tiles(file, lambda x, y: tiles.pop(0), 760, 500, **options)
    return formats.set_tiff_tag(path, "PhotometricInterpretation", PHOTOMETRIC[tag])


@pytest.mark.parametrize("tag", PHOTOMETRIC)
@pytest.mark.parametrize(
    ("actual", "declared"), [("RGB", "RGB"), ("RGB", None), ("YCbCr", "YCbCr"), ("YCbCr", None)]
)
@pytest.mark.parametrize(
    "description",
    [None, "Aperio Image\n|MPP = 1", formats.make_ome_xml(SCAN)],
    ids=["generic", "aperio", "ome"],
)
def test_jpeg_stream_overrides_photometric_tag(tmp_path, description, actual, declared, tag):
    def encode_tile(tile):
        return encode_jpeg_stream(tile, actual, declared)

    notes = assert_slide_matches(
        write_jpeg_tiff(tmp_path / "a.tif", encode_tile, tag, description=description), SCAN
    )
    assert (f"but they are {actual}" in notes) == (actual != tag)


def test_subsampled_jpeg_overrides_rgb_tag(tmp_path):
    assert_slide_matches(write_jpeg_tiff(tmp_path / "a.tif", slides.encode_jpeg, "RGB"), SCAN)


@pytest.mark.parametrize("tag", PHOTOMETRIC)
def test_rgb_samples_override_jfif_header(tmp_path, tag):
    assert_slide_matches(
        write_jpeg_tiff(tmp_path / "a.tif", lambda t: encode_jpeg_stream(t, "RGB", "YCbCr"), tag),
        SCAN,
    )


@pytest.mark.parametrize(
    ("compression", "tag", "actual"),
    [
        ("lzw", "RGB", "RGB"),
        ("jpeg", "RGB", "RGB"),
        ("jpeg", "YCbCr", "RGB"),
        ("jpeg", "YCbCr", "YCbCr"),
        ("zlib", "YCbCr", "YCbCr"),
    ],
)
def test_planar_ome_tiff_is_decoded(tmp_path, compression, tag, actual):
    stored = SCAN if actual == "RGB" else formats.convert_to_ycbcr(SCAN)
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    first = {"description": formats.make_ome_xml(SCAN, "<TiffData/>"), "subifds": 1}
    path = formats.write_tiff_pages(
        tmp_path / "a.ome.tif",
        (stored.transpose(2, 0, 1), options | first),
        (downsample_by_factor(stored, 2).transpose(2, 0, 1), options | {"subfiletype": 1}),
    )
    assert_slide_matches(
        formats.set_tiff_tag(path, "PhotometricInterpretation", PHOTOMETRIC[tag]), SCAN, levels=2
    )


def write_page_per_channel(path, order, channels=""):
    contents = []
    for number, channel in enumerate(order):
        described = {} if number else {"description": formats.make_ome_xml(SCAN, channels)}
        contents.append((SCAN[..., channel], described | {"subifds": 1}))
        contents.append((downsample_by_factor(SCAN, 2)[..., channel], {"subfiletype": 1}))
    return formats.write_tiff_pages(path, *contents)


@pytest.mark.parametrize(
    ("order", "channels"),
    [
        ((0, 1, 2), ""),
        ((2, 1, 0), '<Channel Name="Blue"/><Channel Name="Green"/><Channel Name="Red"/>'),
        (
            (1, 2, 0),
            '<Channel Color="16711935"/><Channel Color="65535"/><Channel Color="-16776961"/>',
        ),
    ],
    ids=["unlisted", "by name", "by colour"],
)
def test_ome_channel_pages_are_ordered(tmp_path, order, channels):
    assert_slide_matches(
        write_page_per_channel(tmp_path / "a.ome.tif", order, channels), SCAN, levels=2
    )


def test_ome_missing_channel_is_rejected(tmp_path):
    with pytest.raises(SlideError, match="lacks pages"):
        Slide(write_page_per_channel(tmp_path / "a.ome.tif", (0, 1)))


def test_zarr_channels_are_reordered(tmp_path):
    def set_channels(labels, colors):
        channels = [{"label": a, "color": b} for a, b in zip(labels, colors, strict=True)]
        zarr.open_group(path).attrs["omero"] = {"channels": channels}
        return path

    path = slides.write_ome_zarr(tmp_path / "a.zarr", SCAN[..., ::-1])
    assert "RGB order" in assert_slide_matches(
        set_channels("012", ["0000FF", "00FF00", "FF0000"]), SCAN
    )
    assert_slide_matches(set_channels("BGR", ["FF0000", "00FF00", "0000FF"]), SCAN)
    with pytest.raises(SlideError, match="names and colours disagree"):
        Slide(set_channels("RGB", ["0000FF", "00FF00", "FF0000"]))


@pytest.mark.parametrize("tile", [(256, 256), None])
@pytest.mark.parametrize(
    ("kind", "value"), [("unspecified", 40), ("unassalpha", 0), ("unassalpha", 255)]
)
def test_padding_sample_is_ignored(tmp_path, tile, kind, value):
    pixels = np.dstack([SCAN, np.full(SCAN.shape[:2], value, np.uint8)])
    assert_slide_matches(
        slides.write_tiff(tmp_path / "a.tif", pixels, tile=tile, extrasamples=[kind]), SCAN
    )


def test_premultiplied_alpha_is_applied_once(tmp_path):
    pixels = np.dstack([SCAN // 2, np.full(SCAN.shape[:2], 128, np.uint8)])
    path = slides.write_tiff(tmp_path / "a.tif", pixels, tile=None, extrasamples=["assocalpha"])
    assert_slide_matches(path, SCAN // 2 + 127)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"photometric": "separated"}, "SEPARATED"), ({"photometric": "minisblack"}, "4 channels")],
)
def test_four_channels_are_not_read_as_rgba(tmp_path, options, cause):
    pixels = np.dstack([SCAN, SCAN[..., 0]])
    with pytest.raises(SlideError, match=cause):
        Slide(slides.write_tiff(tmp_path / "a.tif", pixels, planarconfig="contig", **options))


def test_imagej_channels_are_read_and_stacks_rejected(tmp_path):
    def write_imagej(axes, pixels):
        tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, metadata={"axes": axes})
        return tmp_path / "a.tif"

    assert_slide_matches(write_imagej("CYX", SCAN.transpose(2, 0, 1)), SCAN, requested_mpp=1)
    for axes, pixels in (("ZYX", SCAN.transpose(2, 0, 1)), ("ZYXS", np.stack([SCAN, SCAN]))):
        with pytest.raises(SlideError, match="is a stack"):
            Slide(write_imagej(axes, pixels), 1)


def test_bfconvert_tiff_is_not_stack(tmp_path):
    options = {"photometric": "rgb", "planarconfig": "separate", "tile": None}
    options["description"] = "ImageJ=\nimages=3\nchannels=3\nslices=1\nframes=1"
    contents = [
        (downsample_by_factor(SCAN, factor).transpose(2, 0, 1), options) for factor in (1, 4)
    ]
    assert_slide_matches(formats.write_tiff_pages(tmp_path / "a.tif", *contents), SCAN, levels=2)


def test_palette_png_and_big_endian_strips_are_decoded(tmp_path):
    image = Image.fromarray(SCAN).quantize()
    image.save(tmp_path / "a.png")
    assert_slide_matches(tmp_path / "a.png", SCAN, requested_mpp=1)
    for compression in (None, "zlib"):
        options = {"byteorder": ">", "compression": compression, "rowsperstrip": 7}
        tifffile.imwrite(tmp_path / "a.tif", SCAN.astype(np.uint16) * 16, **options)
        assert_slide_matches(tmp_path / "a.tif", SCAN, requested_mpp=1)


def test_orientation_is_noted_but_not_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(SCAN).save(tmp_path / "a.jpg", exif=exif, quality=95)
    tiff = slides.write_tiff(tmp_path / "a.tif", SCAN, extratags=[(274, "H", 1, 3)])
    for path in (tmp_path / "a.jpg", tiff):
        assert "orientation" in assert_slide_matches(path, SCAN, requested_mpp=1)
