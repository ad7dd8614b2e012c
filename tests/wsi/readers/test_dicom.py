import shutil

import imagecodecs
import numpy as np
import psutil
import pytest
from pydicom import uid

import wsi.readers
from tests.support import dicom, formats, slides
from tests.support.formats import (
    assert_slide_matches,
    downsample_by_factor,
    make_tissue,
    split_into_tiles,
)
from wsi.errors import SlideError
from wsi.slide import Slide

SCAN, OTHER = make_tissue(760, 500), make_tissue(760, 500, seed=1)
RESAMPLED = "VOLUME/RESAMPLED"
JPEG = {"syntax": uid.JPEGBaseline8Bit, "encode": slides.encode_jpeg}
ENCODINGS = {
    "raw": {},
    "raw, implicit": {"syntax": uid.ImplicitVRLittleEndian},
    "raw, planar": {"encode": lambda t: t.transpose(2, 0, 1).tobytes(), "PlanarConfiguration": 1},
    "raw YCbCr": {"encode": formats.convert_to_ycbcr, "PhotometricInterpretation": "YBR_FULL"},
    "JFIF said to be RGB": JPEG,
    "RGB said to be YCbCr": JPEG | {
        "encode": lambda tile: formats.encode_jpeg_stream(tile, "RGB", None),
        "PhotometricInterpretation": "YBR_FULL_422",
    },
    "no offset table": JPEG | {"packing": {"has_bot": False}},
    "split frames": JPEG | {"packing": {"fragments_per_frame": 2}},
    "JP2 boxes": {
        "syntax": uid.JPEG2000,
        "encode": lambda tile: imagecodecs.jpeg2k_encode(tile, 45, codecformat="jp2"),
    },
    "JPEG 2000 of YCbCr": {
        "syntax": uid.JPEG2000,
        "encode": lambda t: imagecodecs.jpeg2k_encode(
            formats.convert_to_ycbcr(t), 45, codecformat="j2k", mct=False
        ),
    },
    "JPEG-LS": {"syntax": uid.JPEGLSLossless, "encode": imagecodecs.jpegls_encode},
    "RLE": {"syntax": uid.RLELossless, "encode": dicom.encode_rle},
}  # fmt: skip


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_all_encodings_are_read_despite_wrong_level_spacing(tmp_path, encoding):
    half = dicom.write_instance(
        tmp_path / "a.dcm", downsample_by_factor(SCAN, 2), kind=RESAMPLED, **ENCODINGS[encoding]
    )
    base = dicom.write_instance(tmp_path / "b.dcm", SCAN, **ENCODINGS[encoding])
    if encoding == "raw":  # Bio-Formats pads its transfer syntax with a space
        for path in (half, base):
            path.write_bytes(path.read_bytes().replace(b"10008.1.2.1\0", b"10008.1.2.1 "))
    assert_slide_matches(tmp_path, SCAN, levels=2)


def test_duplicates_label_and_overview_are_ignored(tmp_path):
    shutil.copy(dicom.write_instance(tmp_path / "a.dcm", SCAN), tmp_path / "copy.dcm")
    dicom.write_instance(
        tmp_path / "b.dcm", formats.pad_to_tiles(downsample_by_factor(SCAN, 4)), 4, kind=RESAMPLED
    )
    dicom.write_instance(tmp_path / "c.dcm", formats.make_label_image(), kind="LABEL/NONE")
    dicom.write_instance(tmp_path / "d.dcm", make_tissue(900, 600, 2), kind="OVERVIEW/NONE")
    assert not assert_slide_matches(tmp_path, SCAN, levels=2)


def test_single_frame_level_is_decoded_once(tmp_path, monkeypatch):
    pixels, decoded, decode = make_tissue(1500, 300), [], imagecodecs.jpegls_decode
    monkeypatch.setattr(
        imagecodecs, "jpegls_decode", lambda data: decoded.append(1) or decode(data)
    )
    dicom.write_instance(
        tmp_path / "a.dcm", pixels, frames=[pixels], Rows=300, Columns=1500, **ENCODINGS["JPEG-LS"]
    )
    with Slide(tmp_path) as slide:
        for x in (0, 1200):
            [square], _ = slide.read_boxes(np.array([[x, 0, 300, 300]]), 300)
            assert (square == pixels[:, x : x + 300]).all()
    assert len(decoded) == 1


@pytest.mark.parametrize("offset_mm", [0, 9])
def test_two_scans_in_series_become_scenes(tmp_path, offset_mm):
    for name, x_mm, pixels in (("1", 0, SCAN), ("2", offset_mm, OTHER)):
        dicom.write_instance(
            tmp_path / f"{name}a.dcm", pixels, **dicom.make_origin_attributes(x_mm)
        )
        half = downsample_by_factor(pixels, 2)
        dicom.write_instance(
            tmp_path / f"{name}b.dcm", half, 2, kind=RESAMPLED, **dicom.make_origin_attributes(x_mm)
        )
    with Slide(tmp_path) as slide:
        assert len(slide.reader.level_sizes) == 2
        for scene, pixels in zip(slide.reader.scenes, (SCAN, OTHER), strict=True):
            assert formats.measure_max_level_error(slide, pixels, scene.origin) < 2


def write_planes_in_order(directory, planes):
    frames = [tile for plane in planes for tile in split_into_tiles(plane)]
    dicom.write_instance(directory / "a.dcm", SCAN, frames=frames, TotalPixelMatrixFocalPlanes=3)


def write_planes_by_position(directory, planes):
    positions = [(column, row, z) for z in (1, 2, 0) for row in range(2) for column in range(3)]
    frames = [tile for z in (1, 2, 0) for tile in split_into_tiles(planes[z])]
    dicom.write_instance(
        directory / "a.dcm", SCAN, frames=frames, **dicom.make_sparse_attributes(positions)
    )


def write_planes_in_files(directory, planes):
    for name, z in zip("abc", (2, 0, 1), strict=True):
        dicom.write_instance(
            directory / f"{name}.dcm", planes[z], **dicom.make_origin_attributes(z_um=z)
        )


@pytest.mark.parametrize(
    "write", [write_planes_in_order, write_planes_by_position, write_planes_in_files]
)
def test_middle_focal_plane_is_read_and_noted(tmp_path, write):
    write(tmp_path, [OTHER, SCAN, OTHER])
    assert "3 focal planes; only the middle one" in assert_slide_matches(tmp_path, SCAN)


def test_missing_sparse_frames_are_white(tmp_path):
    positions = [(column, row, 0) for row in range(2) for column in range(3)]
    frames, expected = split_into_tiles(SCAN)[:0:-1], SCAN.copy()
    dicom.write_instance(
        tmp_path / "a.dcm", SCAN, frames=frames, **dicom.make_sparse_attributes(positions[:0:-1])
    )
    expected[:256, :256] = 255
    assert (
        Slide(tmp_path).read_boxes(np.array([[0, 0, 500, 500]]), 500)[0] == expected[:, :500]
    ).all()


def test_concatenation_requires_all_parts(tmp_path):
    for name, number, frames in (
        ("b", 1, split_into_tiles(SCAN)[:4]),
        ("a", 2, split_into_tiles(SCAN)[4:]),
    ):
        part = {"ConcatenationUID": "2.25.9", "InConcatenationNumber": number}
        part["ConcatenationFrameOffsetNumber"] = 4 * (number - 1)
        dicom.write_instance(tmp_path / f"{name}.dcm", SCAN, frames=frames, **part)
    assert_slide_matches(tmp_path, SCAN)
    (tmp_path / "a.dcm").unlink()
    with pytest.raises(SlideError, match=r"4 frames.*needs 6"):
        Slide(tmp_path)


@pytest.mark.parametrize("encoding", ["raw", "JFIF said to be RGB", "no offset table"])
@pytest.mark.parametrize("fraction", [0.5, 0.98])
def test_truncated_file_is_rejected(tmp_path, encoding, fraction):
    path = dicom.write_instance(tmp_path / "a.dcm", SCAN, **ENCODINGS[encoding])
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(SlideError, match=r"lacks frames in a\.dcm"):
        Slide(path)


def test_missing_finest_level_is_reported(tmp_path):
    half = downsample_by_factor(SCAN, 2)
    dicom.write_instance(tmp_path / "a.dcm", half, 2, kind=RESAMPLED)
    with pytest.raises(SlideError, match=r"lacks its finest level.*2 µm.*--mpp"):
        Slide(tmp_path)
    dicom.write_instance(tmp_path / "b.dcm", downsample_by_factor(SCAN, 4), 2, kind=RESAMPLED)
    with pytest.raises(SlideError, match="lacks its finest level"):
        Slide(tmp_path)
    dicom.write_instance(tmp_path / "b.dcm", downsample_by_factor(SCAN, 4), 4, kind=RESAMPLED)
    assert "may be missing" in assert_slide_matches(tmp_path, half, levels=2, mpp=2)


def test_label_only_series_is_rejected(tmp_path):
    with pytest.raises(SlideError, match="only a label"):
        Slide(
            dicom.write_instance(tmp_path / "a.dcm", formats.make_label_image(), kind="LABEL/NONE")
        )


@pytest.mark.skipif(not psutil.LINUX, reason="counts bytes as Linux does")
def test_open_reads_only_series_headers(tmp_path, monkeypatch):
    target = dicom.write_instance(tmp_path / "own.dcm", make_tissue(2048, 1024))
    other = dicom.write_instance(tmp_path / "0.dcm", SCAN[:256, :256], series="2.25.8")
    for number in range(1, 100):
        (tmp_path / f"{number}.dcm").hardlink_to(other)
    monkeypatch.setattr(wsi.readers, "list_series_files", lambda path: [target])
    Slide(target).close()  # imports
    before = psutil.Process().io_counters().read_chars
    Slide(target).close()
    assert psutil.Process().io_counters().read_chars - before < 50_000
