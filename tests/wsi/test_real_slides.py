import numpy as np
import openslide
import pytest

from tiling.tissue import find_tissue
from wsi.errors import SlideError
from wsi.geometry import PointPx, SizePx
from wsi.slide import Slide, read_thumbnail


@pytest.mark.parametrize(
    ("name", "mpp_override", "reader", "mpp"),
    [
        ("breast-10x.svs", None, "tifffile", 1.0112),
        ("breast-40x-crop.svs", None, "tifffile", 0.2528),
        ("CMU-1-Small-Region.svs", None, "tifffile", 0.499),
        ("jpeg2000-no-mpp.svs", 0.5, "openslide", 0.5),
        ("webp-wrong-mpp.tiff", 0.499, "tifffile", 0.499),
        ("dicom-ybr-full", None, "pydicom", 0.499),
        ("dicom-tiny.dcm", None, "pydicom", 0.499),
        ("bioformats.ome.tiff", 0.5, "tifffile", 0.5),
    ],
)
def test_real_slide_is_read(real_data, name, mpp_override, reader, mpp):
    with Slide(real_data / "slides" / name, mpp_override) as slide:
        assert slide.reader.name.startswith(reader)
        assert slide.spacing == pytest.approx((mpp, mpp), rel=1e-3)
        thumbnail = read_thumbnail(slide, 8)
    assert not thumbnail.unreadable.any() and np.ptp(thumbnail.pixels) > 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("jpeg2000-no-mpp.svs", "does not state.*--mpp"),
        ("webp-wrong-mpp.tiff", "0.00499.*--mpp"),
        ("fluorescence (560).ndpi", "fluorescence does"),
    ],
)
def test_real_slide_error_names_cause(real_data, name, cause):
    with pytest.raises(SlideError, match=cause):
        find_tissue(Slide(real_data / "slides" / name))


@pytest.mark.parametrize("name", ["webp-wrong-mpp.tiff", "dicom-ybr-full"])
def test_readers_agree_on_same_section(real_data, name):
    first, second = (
        read_thumbnail(Slide(real_data / "slides" / file_name, 0.499), 8).pixels.astype(int)
        for file_name in ("CMU-1-Small-Region.svs", name)
    )
    assert np.abs(first - second).mean() < 3


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "breast-10x.svs"])
def test_jpeg_tiles_match_openslide(real_data, name, monkeypatch):
    path, origin, size = real_data / "slides" / name, PointPx(901, 777), SizePx(700, 1001)
    expected = openslide.OpenSlide(path).read_region(origin, 0, size).convert("RGB")
    with Slide(path) as slide:
        slide.reader.read(0, origin, SizePx(1, 1))
        monkeypatch.delattr(openslide.OpenSlide, "read_region")
        assert np.abs(slide.reader.read(0, origin, size) - np.int16(expected)).max() <= 1


def test_dicom_frames_match_openslide(real_data):
    path = real_data / "slides/dicom-tiny.dcm"
    expected = openslide.OpenSlide(path).read_region((3, 7), 0, (40, 30)).convert("RGB")
    with Slide(path) as slide:
        assert (slide.reader.read(0, PointPx(3, 7), SizePx(40, 30)) == np.asarray(expected)).all()
