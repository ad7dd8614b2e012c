import os
import shutil

import psutil
import pydicom
import pytest
from pydicom.dataset import FileMetaDataset

from tests.support import slides
from wsi.discovery import find_slides
from wsi.files import compute_fingerprint, list_series_files


def write_dicom(path, series, pixel_bytes=0):
    header = pydicom.Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    header.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
    header.SOPInstanceUID, header.SeriesInstanceUID = pydicom.uid.generate_uid(), series
    if pixel_bytes:
        header.add_new("PixelData", "OB", pydicom.encaps.encapsulate([bytes(pixel_bytes)]))
    path.parent.mkdir(exist_ok=True)
    header.save_as(path, enforce_file_format=True)


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("x")


def discover_names(directory, kind="slides"):
    result = find_slides(directory, skip=lambda path: path.name == "results")
    return sorted(path.relative_to(directory).as_posix() for path in getattr(result, kind))


def test_discovery_lists_slides_without_duplicates(tmp_path):
    touch_files(
        tmp_path, "a.svs", "._a.svs", "a.png", "notes.txt", "b.mrxs", "b/Data0000.dat",
        "b/preview.jpg", "sub/A.NDPI", "results/x.tiff", "__MACOSX/c.svs", "fields/f.png",
    )  # fmt: skip
    for name, series in (("one/1.dcm", "1"), ("one/2.dcm", "1"), ("two/1", "2"), ("two/2", "3")):
        write_dicom(tmp_path / name, series)
    slides.write_ome_zarr(tmp_path / "z.zarr", slides.make_background(8, 8))
    (tmp_path / "sub" / "up").symlink_to(tmp_path)
    assert discover_names(tmp_path) == [
        "a.svs", "b.mrxs", "fields/f.png", "one", "sub/A.NDPI", "two/1", "two/2", "z.zarr",
    ]  # fmt: skip


def test_discovery_reports_previews_and_masks_as_skipped(tmp_path):
    previews = ["a_label.tif", "a_mask.ome.tif", "pictures/a.svs.png", "thumbnails/1.jpg"]
    touch_files(
        tmp_path, "a.svs", "label.tif", "qupath/project.qpproj", "qupath/data/1/x.jpg", *previews
    )
    assert discover_names(tmp_path) == ["a.svs", "label.tif"]
    assert discover_names(tmp_path, "images") == previews


def test_discovery_lists_unsupported_slides(tmp_path):
    unreadable = ["b.svs.partial", "c.ndpi.crdownload", "d.svs.gz", "e.vsi", "f.mds", "g.jp2"]
    touch_files(
        tmp_path, "a.svs", "a.svs.gz", "a.svs.parcel", "_e_/x.tif", "h/Slidedat.ini", *unreadable
    )
    touch_files(tmp_path, "i.ome.zarr/0/0")
    with (tmp_path / "scan.xyz").open("wb") as file:
        file.truncate(30_000_000)
    assert discover_names(tmp_path) == ["a.svs", *unreadable, "h", "i.ome.zarr"]
    assert discover_names(tmp_path, "large_files") == ["scan.xyz"]


def test_dicom_headers_are_read_once_per_directory(tmp_path):
    for number in range(20):
        write_dicom(tmp_path / f"{number:02}.dcm", str(number // 2), pixel_bytes=1_000_000)
    before = psutil.Process().io_counters().read_chars
    for number in range(20):
        assert len(list_series_files(tmp_path / f"{number:02}.dcm")) == 2
    assert psutil.Process().io_counters().read_chars - before < 1_000_000


@pytest.mark.parametrize("write", [slides.write_tiff, slides.write_ome_zarr])
def test_fingerprint_depends_only_on_content(tmp_path, write):
    pixels = slides.make_section()
    path, copy = write(tmp_path / "a", pixels), tmp_path / "b"
    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, copy)
    os.utime(copy, ns=(0, 1))
    assert compute_fingerprint(copy) == compute_fingerprint(path)
    pixels[500, 500, 0] += 1
    assert compute_fingerprint(write(tmp_path / "a", pixels)) != compute_fingerprint(copy)
