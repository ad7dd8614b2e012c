import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from tests.support import slides
from wsi.errors import SlideError
from wsi.slide import Slide

PIXELS = slides.make_section()


def read_square(slide, x, y, side, out_side=None):
    squares, readable = slide.read_boxes(np.array([[x, y, side, side]]), out_side or side)
    assert readable.all()
    return squares[0]


def write_png(path, pixels):
    Image.fromarray(pixels).save(path, "PNG")
    return path


LOSSLESS = {
    "tiled.tiff": lambda path: slides.write_tiff(path, PIXELS),
    "striped.tiff": lambda path: slides.write_tiff(path, PIXELS, tile=None),
    "planar.tiff": lambda path: slides.write_tiff(
        path, PIXELS.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "16-bit.tiff": lambda path: slides.write_tiff(path, PIXELS.astype(np.uint16) * 257),
    "12-bit.tiff": lambda path: slides.write_tiff(path, PIXELS.astype(np.uint16) * 16),
    "a.ome.tiff": lambda path: slides.write_ome_tiff(path, PIXELS, level_widths=[240]),
    "v4.zarr": lambda path: slides.write_ome_zarr(path, PIXELS),
    "v5.zarr": lambda path: slides.write_ome_zarr(path, PIXELS, version="0.5"),
    "a.png": lambda path: write_png(path, PIXELS),
    "png-named.svs": lambda path: write_png(path, PIXELS),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_formats_return_stored_pixels(tmp_path, name):
    with Slide(LOSSLESS[name](tmp_path / name), 1.0 if "png" in name else None) as slide:
        assert slide.size == (960, 768)
        assert slide.spacing == pytest.approx((1, 1))
        assert (read_square(slide, 250, 130, 300) == PIXELS[130:430, 250:550]).all()


def test_jpeg_pixels_match_tifffile(tmp_path):
    path = slides.write_svs_slide(tmp_path / "a.svs")
    with Slide(path) as slide:
        gap = (
            read_square(slide, 250, 130, 300).astype(int) - tifffile.imread(path)[130:430, 250:550]
        )
    assert np.abs(gap).max() <= 1


def test_pixels_outside_slide_are_white(tmp_path):
    with Slide(slides.write_tiff(tmp_path / "a.tiff", PIXELS)) as slide:
        square = read_square(slide, 900, 700, 96)
    assert (square[:68, :60] == 245).all()
    assert (square[68:] == 255).all() and (square[:, 60:] == 255).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mpp": None}, "does not state"),
        ({"mpp": None, "resolution": (72, 72), "resolutionunit": "INCH"}, "352.78"),
        ({"mpp": 0.005}, "0.005"),
        ({"mpp": (0.25, 0.5)}, "0.25×0.5 µm, which are far from square"),
        ({"mpp": (0.4, 0.3)}, "far from square"),
    ],
)
def test_missing_or_implausible_spacing_requires_mpp(tmp_path, options, message):
    path = slides.write_tiff(tmp_path / "a.tiff", PIXELS, **options)
    with pytest.raises(SlideError, match=rf"a\.tiff.*{message}.*--mpp"):
        Slide(path)
    assert Slide(path, mpp=0.5).spacing == (0.5, 0.5)


PHILIPS_XML = """<?xml version="1.0" encoding="UTF-8" ?><DataObject ObjectType="DPUfsImport">
<Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">
<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>
<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.00025"</Attribute>
<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>
<DataObject ObjectType="PixelDataRepresentation">
<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.00025"</Attribute>
</DataObject></Array></Attribute></DataObject></Array></Attribute></DataObject>"""


@pytest.mark.parametrize(
    ("write", "spacing"),
    [
        (
            lambda path: slides.write_tiff(path, PIXELS, resolution=((80001, 2), (80001, 2))),
            (0.249997, 0.249997),
        ),
        (lambda path: slides.write_tiff(path, PIXELS, (0.4, 0.5)), (0.4, 0.5)),
        (lambda path: slides.write_ome_tiff(path, PIXELS, (0.5, 0.6)), (0.5, 0.6)),
        (
            lambda path: slides.write_tiff(
                path, PIXELS, None, software="Philips DP v1.0", description=PHILIPS_XML
            ),
            (0.25, 0.25),
        ),
    ],
    ids=["fraction", "non-square", "ome", "philips"],
)
def test_spacing_is_read_per_axis(tmp_path, write, spacing):
    assert Slide(write(tmp_path / "a.tiff")).spacing == pytest.approx(spacing, rel=1e-5)


def test_latin_1_description_is_parsed(tmp_path):
    description = "Aperio Image\n0.5 µm|MPP = 0.5".encode("latin-1")
    path = slides.write_tiff(tmp_path / "a.svs", PIXELS, None, description=description)
    assert Slide(path).spacing == (0.5, 0.5)


def test_sparse_gaps_are_white_and_preserve_qupath_origin(tmp_path):
    with Slide(
        slides.write_sparse_tiff(tmp_path / "a.tiff", slides.make_section(1024, 768))
    ) as slide:
        assert slide.reader.qupath_origin == (0, 0)
        assert (read_square(slide, 0, 0, 200) == 255).all()
        assert read_square(slide, 300, 270, 96).mean((0, 1)) == pytest.approx(slides.PURPLE, abs=3)


@pytest.mark.parametrize("write", [slides.write_tiff, slides.write_ome_tiff])
@pytest.mark.parametrize("side_px", [16, 64, 96, 250])
def test_far_corner_aligns_within_one_output_pixel(tmp_path, write, side_px):
    pixels = slides.make_background(4109, 4109, (255, 255, 255))
    pixels[3960:4040, 3980:4060] = 0
    with Slide(write(tmp_path / "a.tiff", pixels, 0.2527, level_widths=[1027, 256])) as slide:
        assert len(slide.reader.level_sizes) == 3
        darkness = 255.0 - read_square(slide, 3700, 3720, 380, side_px)[..., 1]
    centers = (np.arange(side_px) + 0.5) * 380 / side_px
    x, y = (darkness.sum(axis) @ centers / darkness.sum() for axis in (0, 1))
    assert (3700 + x, 3720 + y) == pytest.approx((4020, 4000), abs=380 / side_px)


def test_best_level_is_coarsest_sufficient(tmp_path):
    slide = Slide(slides.write_tiff(tmp_path / "a.tiff", PIXELS, level_widths=[240, 60]))
    assert [slide.get_best_level(zoom) for zoom in (0.5, 3.8, 3.95, 15, 40)] == [0, 0, 1, 1, 2]


def test_corrupt_tile_affects_only_overlapping_boxes(tmp_path):
    path = slides.corrupt_tile(slides.write_svs_slide(tmp_path / "a.svs"), 5)
    with pytest.raises(openslide.OpenSlideError):
        openslide.OpenSlide(path).read_region((256, 256), 0, (9, 9))
    boxes = np.array([[x, y, 96, 96] for y in range(0, 768, 96) for x in range(0, 960, 96)])
    _, readable = Slide(path).read_boxes(boxes, 96)
    touches = ((boxes[:, :2] + 96 > 256) & (boxes[:, :2] < 512)).all(axis=1)
    assert (readable == ~touches).all()


def write_truncated(path):
    path.write_bytes(slides.write_svs_slide(path).read_bytes()[:50_000])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("notes"), "not a slide"),
        (write_truncated, "truncated"),
        (lambda path: slides.write_tiff(path, PIXELS[..., 0]), "greyscale"),
        (lambda path: slides.write_tiff(path, PIXELS[..., 0].astype(np.uint16)), "greyscale"),
        (
            lambda path: slides.write_tiff(path, PIXELS.astype(np.float32), photometric="rgb"),
            "float32",
        ),
        (
            lambda path: tifffile.imwrite(
                path, np.ones((5, 300, 300), np.uint16), ome=True, metadata={"axes": "CYX"}
            ),
            "fluorescence",
        ),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, write, cause):
    write(tmp_path / "bad.svs")
    with pytest.raises(SlideError, match=rf"^\S*bad\.svs .*{cause}.*; "):
        Slide(tmp_path / "bad.svs")


def test_unit_spacing_beyond_glass_slide_requires_mpp(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tiff") as file:
        tile = slides.encode_jpeg(PIXELS[:256, :256])
        slides.write_tiles(file, lambda x, y: b"" if x else tile, 80_000, 256, mpp=1)
    with pytest.raises(SlideError, match=r"exactly 1 µm/px.*placeholder.*--mpp"):
        Slide(tmp_path / "a.tiff")
    with Slide(tmp_path / "a.tiff", 0.25) as slide:
        assert slide.reader.declared_spacing is None  # so a batch's --mpp applies to it


def test_oversized_slide_is_rejected(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tiff") as file:
        tile = slides.encode_jpeg(PIXELS[:256, :256])
        slides.write_tiles(file, lambda x, y: b"" if x else tile, 2_100_000, 256, mpp=0.1)
    with pytest.raises(SlideError, match="over the limit of 2,000,000 px"):
        Slide(tmp_path / "a.tiff")


def test_corrupt_jpeg_data_is_not_concealed(tmp_path):
    path = slides.write_svs_slide(tmp_path / "a.svs")
    with tifffile.TiffFile(path) as file:
        middle = file.pages[0].dataoffsets[5] + file.pages[0].databytecounts[5] // 2
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9" * 20)
    _, readable = Slide(path).read_boxes(np.array([[0, 0, 96, 96], [300, 300, 96, 96]]), 96)
    assert readable.tolist() == [True, False]
