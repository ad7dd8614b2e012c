"""Write valid and malformed DICOM whole-slide files."""

import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels.encoders import RLELosslessEncoder

from tests.support.formats import TILE_PX, split_into_tiles


def make_dataset(**attributes):
    dataset = pydicom.Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def write_instance(
    path, pixels, mpp=1.0, syntax=uid.ExplicitVRLittleEndian, encode=bytes, frames=None,
    kind="VOLUME/NONE", series="2.25.7", packing=None, **attributes,
):  # fmt: skip
    """Write one file of a series. `frames` replace the tiles of `pixels`, in row order.

    An attribute that is None is omitted.
    """
    encoded_frames = [
        bytes(encode(tile)) for tile in (split_into_tiles(pixels) if frames is None else frames)
    ]
    measures = make_dataset(
        PixelSpacing=[mpp / 1000] * 2, SliceThickness=1, SpacingBetweenSlices=0.001
    )
    defaults = {
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage, "SOPInstanceUID": uid.generate_uid(),
        "StudyInstanceUID": "2.25.1", "FrameOfReferenceUID": "2.25.2", "SeriesInstanceUID": series,
        "ImageType": ["ORIGINAL", "PRIMARY", *kind.split("/")], "Modality": "SM",
        "TotalPixelMatrixRows": len(pixels), "TotalPixelMatrixColumns": pixels.shape[1],
        "TotalPixelMatrixFocalPlanes": 1, "NumberOfOpticalPaths": 1,
        "OpticalPathSequence": [make_dataset(OpticalPathIdentifier="0")],
        "Rows": TILE_PX, "Columns": TILE_PX, "NumberOfFrames": len(encoded_frames),
        "DimensionOrganizationType": "TILED_FULL", "PhotometricInterpretation": "RGB",
        "SamplesPerPixel": 3, "PlanarConfiguration": 0, "PixelRepresentation": 0,
        "BitsAllocated": 8, "BitsStored": 8, "HighBit": 7,
        "SharedFunctionalGroupsSequence": [make_dataset(PixelMeasuresSequence=[measures])],
    }  # fmt: skip
    file = make_dataset(**{k: v for k, v in (defaults | attributes).items() if v is not None})
    file.file_meta = pydicom.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = syntax
    content = (
        encapsulate(encoded_frames, **packing or {})
        if syntax.is_compressed
        else b"".join(encoded_frames)
    )
    file.add_new("PixelData", "OB", content)
    path.parent.mkdir(exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def make_origin_attributes(x_mm=0, z_um=0):
    offsets = make_dataset(
        XOffsetInSlideCoordinateSystem=x_mm,
        YOffsetInSlideCoordinateSystem=0,
        ZOffsetInSlideCoordinateSystem=z_um,
    )
    return {"TotalPixelMatrixOriginSequence": [offsets]}


def make_sparse_attributes(coordinates):
    """Return TILED_SPARSE attributes for frames at (column, row, depth) `coordinates`."""
    positions = [
        make_dataset(
            ColumnPositionInTotalImagePixelMatrix=column * TILE_PX + 1,
            RowPositionInTotalImagePixelMatrix=row * TILE_PX + 1,
            ZOffsetInSlideCoordinateSystem=depth,
        )
        for column, row, depth in coordinates
    ]
    return {
        "DimensionOrganizationType": "TILED_SPARSE",
        "PerFrameFunctionalGroupsSequence": [
            make_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ],
    }


def encode_rle(tile):
    return RLELosslessEncoder.encode(
        tile, rows=TILE_PX, columns=TILE_PX, samples_per_pixel=3, number_of_frames=1,
        bits_allocated=8, bits_stored=8, pixel_representation=0, planar_configuration=0,
        photometric_interpretation="RGB",
    )  # fmt: skip
