"""DICOM as converters write it: with omitted attributes, and with placeholder pixel sizes."""

import pytest

from tests.support import dicom, formats
from tests.support.formats import assert_slide_matches, downsample_by_factor, split_into_tiles
from wsi.errors import SlideError
from wsi.slide import Slide

SCAN = formats.make_tissue(760, 500)
POSITIONS = [(column, row, 0) for row in range(2) for column in range(3)]
NO_SPACING = {"SharedFunctionalGroupsSequence": None}


def make_size_attributes(volume_mm, spacing_mm=None):
    measures = [dicom.make_dataset(PixelSpacing=spacing_mm)]
    return {
        "ImagedVolumeWidth": volume_mm[0],
        "ImagedVolumeHeight": volume_mm[1],
        "SharedFunctionalGroupsSequence": [dicom.make_dataset(PixelMeasuresSequence=measures)],
    }


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": None},
        {"ImageType": ""},
        {"ImageType": ["DERIVED", "PRIMARY"]},
        {"SOPInstanceUID": "2.25.3"},
        {"ConcatenationUID": "", "NumberOfFrames": None},
        dict.fromkeys(["ImageType", "DimensionOrganizationType", "FrameOfReferenceUID"]),
        dict.fromkeys(
            ["OpticalPathSequence", "NumberOfOpticalPaths", "TotalPixelMatrixFocalPlanes"]
        ),
        dict.fromkeys(["PhotometricInterpretation", "PlanarConfiguration", "SamplesPerPixel"]),
        make_size_attributes((0.76, 0.5)),
    ],
    ids=lambda attributes: ",".join(attributes),
)
def test_series_with_omitted_attributes_is_read(tmp_path, attributes):
    dicom.write_instance(tmp_path / "a.dcm", SCAN, **attributes)
    dicom.write_instance(tmp_path / "b.dcm", downsample_by_factor(SCAN, 2), 2, **attributes)
    dicom.write_instance(tmp_path / "c.dcm", formats.make_label_image(), kind="LABEL/NONE")
    assert not assert_slide_matches(tmp_path, SCAN, levels=2)


@pytest.mark.parametrize("declares_label", ["YES", None])
def test_label_without_image_type_is_skipped(tmp_path, declares_label):
    dicom.write_instance(tmp_path / "a.dcm", SCAN, ImageType=None)
    label = formats.make_label_image()
    dicom.write_instance(
        tmp_path / "b.dcm", label, 20, ImageType=None, SpecimenLabelInImage=declares_label
    )
    assert_slide_matches(tmp_path, SCAN)


def test_single_frame_needs_no_pixel_matrix(tmp_path):
    pixels, size = (
        SCAN[:256, :256],
        dict.fromkeys(["TotalPixelMatrixRows", "TotalPixelMatrixColumns"]),
    )
    assert_slide_matches(dicom.write_instance(tmp_path / "a.dcm", pixels, **size), pixels)


def test_undeclared_focal_planes_are_counted(tmp_path):
    planes = [SCAN[::-1], SCAN, SCAN[::-1]]
    frames = [tile for plane in planes for tile in split_into_tiles(plane)]
    dicom.write_instance(tmp_path / "a.dcm", SCAN, frames=frames, TotalPixelMatrixFocalPlanes=None)
    assert "3 focal planes" in assert_slide_matches(tmp_path, SCAN)


@pytest.mark.parametrize("concatenation", [None, "2.25.9"])
def test_level_in_unnumbered_files_is_joined_and_gap_is_noted(tmp_path, concatenation):
    for start in (0, 2, 4):
        dicom.write_instance(
            tmp_path / f"{start}.dcm",
            SCAN,
            frames=split_into_tiles(SCAN)[start : start + 2],
            ConcatenationUID=concatenation,
            **dicom.make_sparse_attributes(POSITIONS[start : start + 2]),
        )
    assert not assert_slide_matches(tmp_path, SCAN)
    (tmp_path / "4.dcm").unlink()
    with Slide(tmp_path) as slide:
        assert "one may be missing" in slide.reader.notes[0]


@pytest.mark.parametrize(
    "attributes",
    [
        NO_SPACING | {"PixelSpacing": [0.0005, 0.0005]},
        make_size_attributes((0.38, 0.25)),
        make_size_attributes((0.38, 0.25), [0.38 / 500, 0.25 / 760]),
        make_size_attributes((25, 75), [0.0005, 0.0005]),
        make_size_attributes((1, 1), [0.0005, 0.0005]),
    ],
    ids=["top level", "volume only", "Orthanc's crossed axes", "volume of the glass", "wsic"],
)
def test_spacing_is_found(tmp_path, attributes):
    dicom.write_instance(tmp_path / "a.dcm", SCAN, **attributes)
    assert_slide_matches(tmp_path, SCAN, mpp=0.5)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        (make_size_attributes((15, 15), [15 / 500, 15 / 760]), "placeholder"),
        (make_size_attributes((15, 15), [0.00025, 0.00025]), "placeholder"),
        (make_size_attributes((1, 1), [0.0016, 0.0016]), "placeholder"),
        (make_size_attributes((0.76, 0.5), [0.00025, 0.00025]), "two pixel sizes"),
        (make_size_attributes((0.38, 15), [0.0005, 0.002]), "far from square"),
        (make_size_attributes((25, 75)), "does not state"),
    ],
    ids=["Orthanc", "WSI2DICOM", "wsic", "conflict", "non-square", "volume of the glass"],
)
def test_untrustworthy_spacing_requires_mpp(tmp_path, attributes, cause):
    dicom.write_instance(tmp_path / "a.dcm", SCAN, **attributes)
    with pytest.raises(SlideError, match=rf"{cause}.*--mpp"):
        Slide(tmp_path)
    assert_slide_matches(tmp_path, SCAN, mpp=0.5, requested_mpp=0.5)
