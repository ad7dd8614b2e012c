"""Formats that OpenSlide reads: its errors are reported, and skipped planes are noted."""

import pytest

from tests.support import formats
from tests.support.formats import assert_slide_matches, downsample_by_factor, make_tissue
from wsi.errors import SlideError
from wsi.slide import Slide

SCAN, OTHER = make_tissue(768, 512), make_tissue(768, 512, seed=1)


def test_bif_is_stitched_or_rejected(tmp_path):
    assert Slide(formats.write_ventana_bif(tmp_path / "a.bif", "RIGHT")).size == (496, 496)
    with pytest.raises(SlideError, match=r"b\.bif is a Ventana BIF.*LEFT.*bioformats2raw"):
        Slide(formats.write_ventana_bif(tmp_path / "b.bif", "LEFT"), 1)


def test_leica_with_mixed_objectives_is_rejected(tmp_path):
    path = formats.write_leica_scn(tmp_path / "a.scn", [(SCAN, (0, 9), 1), (OTHER, (2000, 0), 2)])
    with pytest.raises(SlideError, match=r"Leica SCN.*dissimilar.*bioformats2raw"):
        Slide(path)


def test_unreadable_czi_error_suggests_conversion(tmp_path):
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE".ljust(1024, b"\0"))
    with pytest.raises(SlideError, match=r"Zeiss CZI.*bioformats2raw"):
        Slide(tmp_path / "a.czi")


def test_ndpi_focal_plane_is_noted(tmp_path):
    path = formats.write_ndpi(tmp_path / "a.ndpi", {-2000: OTHER, 0: SCAN, 2000: OTHER})
    with Slide(path) as slide:
        assert formats.measure_max_level_error(slide, SCAN) < 2
        assert slide.reader.notes == [
            "The file holds 3 focal planes; only the one at z = 0 is read."
        ]
    assert Slide(formats.write_ndpi(tmp_path / "b.ndpi", {0: SCAN})).reader.notes == []


def test_scn_focal_plane_is_noted(tmp_path):
    path = formats.write_leica_scn(tmp_path / "a.scn", [(SCAN, (256, 256), 1)], planes=2)
    assert "2 focal planes" in Slide(path).reader.notes[0]


@pytest.mark.parametrize("compression", ["jpeg", 33005])
def test_svs_reads_first_focal_plane_at_every_level(tmp_path, compression):
    options = {"description": "Aperio Image\n|MPP = 1", "compression": compression}
    contents = [
        (downsample_by_factor(plane, k), options) for k in (1, 4) for plane in (SCAN, OTHER)
    ]
    path = formats.write_tiff_pages(tmp_path / "a.svs", *contents)
    assert "2 focal planes; only the first" in assert_slide_matches(path, SCAN, levels=2)
