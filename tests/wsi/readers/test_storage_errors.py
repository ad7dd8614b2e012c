"""Transient I/O errors, and the cost of reading."""

import errno
import io
import itertools
import os
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import openslide
import psutil
import pytest
import tifffile

from tests.support import dicom, formats, slides
from wsi.errors import RegionDecodeError, SlideError
from wsi.slide import Slide, read_thumbnail

SCAN = formats.make_tissue(760, 500)
BOX = np.array([[200, 100, 300, 300]])
WRITERS = {
    "a.svs": lambda path: slides.write_svs_slide(path, SCAN),
    "strips.tif": lambda path: slides.write_tiff(path, SCAN, tile=None, compression="zlib"),
    "a.dcm": lambda path: dicom.write_instance(path, SCAN),
}
linux_only = pytest.mark.skipif(not psutil.LINUX, reason="measures as Linux does")


class FlakyStorage:
    """Injects errors into every opened file. As on NFS, a stale handle never recovers."""

    def __init__(self, monkeypatch):
        self.is_failing = lambda: False
        storage, real_open = self, Path.open

        class File(io.BufferedReader):
            is_stale = False

            def read(self, length=-1):
                self.is_stale = self.is_stale or storage.is_failing()
                if self.is_stale:
                    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
                return super().read(length)

        def open_file(path, mode="r", *others, **options):
            return (
                File(io.FileIO(path)) if mode == "rb" else real_open(path, mode, *others, **options)
            )

        monkeypatch.setattr(Path, "open", open_file)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)

    def fail_at(self, *numbers):
        self.reads = itertools.count()
        self.is_failing = lambda: next(self.reads) in numbers


@pytest.fixture
def storage(monkeypatch):
    return FlakyStorage(monkeypatch)


def assert_reads_scan(slide):
    squares, readable = slide.read_boxes(BOX, 300)
    assert readable.all() and np.abs(squares[0] - SCAN[100:400, 200:500].astype(int)).mean() < 3


@pytest.mark.parametrize("name", WRITERS)
def test_transient_read_error_is_retried(tmp_path, storage, name):
    with Slide(WRITERS[name](tmp_path / name)) as slide:
        storage.fail_at(0, 1)
        assert_reads_scan(slide)
        assert next(storage.reads) > 2


@pytest.mark.parametrize("name", WRITERS)
def test_persistent_error_fails_slide_not_tile(tmp_path, storage, name):
    with Slide(WRITERS[name](tmp_path / name)) as slide:
        storage.is_failing = lambda: True
        for attempt in (lambda: slide.read_boxes(BOX, 300), lambda: Slide(slide.path)):
            with pytest.raises(SlideError, match=r"Stale.*run it again") as raised:
                attempt()
            assert not isinstance(raised.value, RegionDecodeError)
        storage.is_failing = lambda: False
        assert_reads_scan(slide)


def test_transient_open_error_loses_no_scan_or_level(tmp_path, storage):
    scans = (SCAN[:300, :300], formats.make_tissue(300, 280, 1))
    contents = [
        (formats.downsample_by_factor(s, k), {"subfiletype": k - 1}) for s in scans for k in (1, 2)
    ]
    path = formats.write_tiff_pages(tmp_path / "a.tif", *contents)
    storage.fail_at()
    expected = Slide(path).reader.level_sizes
    for number in range(next(storage.reads)):
        storage.fail_at(number)
        with Slide(path) as slide:
            assert slide.reader.level_sizes == expected and len(slide.reader.scenes) == 2


def test_removed_zarr_is_not_read_as_empty(tmp_path, storage):
    slide = Slide(slides.write_ome_zarr(tmp_path / "a.zarr", SCAN))
    slide.path.rename(tmp_path / "gone")
    with pytest.raises(SlideError, match="run it again"):
        slide.read_boxes(BOX, 300)


@pytest.mark.parametrize("message", ["Cannot read raw tile", os.strerror(errno.EIO)])
def test_transient_openslide_error_is_retried(tmp_path, storage, monkeypatch, message):
    slide = Slide(formats.write_leica_scn(tmp_path / "a.scn", [(SCAN, (0, 0), 1)]))
    errors, real_read = [openslide.OpenSlideError(message)], openslide.OpenSlide.read_region

    def read_region(*arguments):
        if errors:
            raise errors.pop()
        return real_read(*arguments)

    monkeypatch.setattr(openslide.OpenSlide, "read_region", read_region)
    assert_reads_scan(slide)
    assert not errors


def test_codec_oserror_counts_as_corruption(tmp_path, monkeypatch):
    def raise_codec_error(*window):
        raise OSError("broken data stream")

    slide = Slide(WRITERS["a.svs"](tmp_path / "a.svs"))
    monkeypatch.setattr(slide.reader, "read", raise_codec_error)
    assert not slide.read_boxes(BOX, 300)[1].any()


@linux_only
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_wide_strips_are_read_about_once(tmp_path, compression):
    row = np.random.default_rng(0).integers(0, 255, (1, 61_440, 3), np.uint8)
    pixels = row + np.arange(256, dtype=np.uint8)[:, None, None]
    path = slides.write_tiff(
        tmp_path / "a.tif", pixels, tile=None, rowsperstrip=1, compression=compression
    )
    corners = range(0, 61_440, 2048)

    def read_blocks(slide):
        for x in corners:
            [square], _ = slide.read_boxes(np.array([[x, 0, 256, 256]]), 256)
            assert (square == pixels[:, x : x + 256]).all()

    for read in (read_blocks, lambda slide: read_thumbnail(slide, 8)):
        with Slide(path) as slide:
            before = psutil.Process().io_counters().read_chars
            read(slide)
            assert psutil.Process().io_counters().read_chars - before < 3 * pixels.nbytes


def test_strips_are_correct_after_cache_eviction(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (25_000, 32, 3), np.uint8)
    path = slides.write_tiff(
        tmp_path / "a.tif", pixels, tile=None, rowsperstrip=48, compression="zlib"
    )
    boxes = np.array([[0, y, 32, 32] for y in range(0, 24_992, 32)])
    with Slide(path) as slide:
        for _ in range(2):
            assert (slide.read_boxes(boxes, 32)[0].reshape(-1, 32, 3) == pixels[:24_992]).all()


def test_corrupt_strip_affects_only_its_rows(tmp_path):
    path = slides.write_tiff(
        tmp_path / "a.tif", SCAN, tile=None, rowsperstrip=100, compression="zlib"
    )
    assert len(tifffile.TiffFile(path).pages[0].dataoffsets) == 5
    boxes = np.array([[0, y, 100, 100] for y in range(0, 500, 100)])
    _, readable = Slide(slides.corrupt_tile(path, 2)).read_boxes(boxes, 100)
    assert readable.tolist() == [True, True, False, True, True]


def write_black_png(path, side, rows):
    """Encode the PNG manually, so that this process never holds its pixels."""
    compressor = zlib.compressobj(1)
    data = (
        b"".join(compressor.compress(bytes(1 + 3 * side)) for _ in range(rows)) + compressor.flush()
    )
    chunks = [b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0), b"IDAT" + data, b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@linux_only
def test_png_size_limit_bounds_memory(tmp_path):
    with pytest.raises(SlideError, match=r"limit of 150,000,000 pixels.*tiled TIFF"):
        Slide(write_black_png(tmp_path / "over.png", 19_974, rows=1), 1)
    script = (
        "import pathlib, sys; from wsi.slide import Slide; Slide(pathlib.Path(sys.argv[1]), 1);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    path = write_black_png(tmp_path / "a.png", 12_247, rows=12_247)
    assert int(subprocess.check_output([sys.executable, "-c", script, path])) < 750_000  # kB
