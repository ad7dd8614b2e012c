"""Write slides with the quirks of particular scanners and converters."""

import struct

import cv2
import imagecodecs
import numpy as np
import tifffile
import zarr
from PIL import Image

from tests.support import slides
from wsi.slide import Slide

TILE_PX = 256


def make_tissue(width=1100, height=700, seed=0):
    """Return mottled tissue inside a background margin. Each `seed` gives another texture."""
    coarse = np.random.default_rng(seed).random((height // 24 + 2, width // 24 + 2), np.float32)
    nuclei = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_LINEAR)[..., None]
    pixels = slides.make_background(width, height)
    inner = np.s_[height // 8 : -height // 16, width // 8 : -width // 16]
    pixels[inner] = (nuclei * slides.PURPLE + (1 - nuclei) * slides.PINK)[inner]
    return pixels


def make_label_image(width=400, height=400):
    pixels = slides.make_background(width, height, (235, 235, 235))
    pixels[40:-40, 40:-40:16] = 15
    return pixels


def downsample_by_factor(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def pad_to_tiles(pixels, color=0):
    padding = [(0, -side % TILE_PX) for side in pixels.shape[:2]]
    return np.pad(pixels, [*padding, (0, 0)], constant_values=color)


def split_into_tiles(pixels):
    padded_pixels = pad_to_tiles(pixels, 255)
    rows = np.split(padded_pixels, len(padded_pixels) // TILE_PX)
    return [tile.copy() for row in rows for tile in np.split(row, row.shape[1] // TILE_PX, axis=1)]


def measure_max_level_error(slide, pixels, origin=(0, 0)):
    """Return the largest mean absolute error of any level against `pixels` at `origin`."""
    side = min(pixels.shape[:2]) // 32 * 32
    x, y = (pixels.shape[1] - side) // 32 * 32, (len(pixels) - side) // 32 * 32
    box = np.array([[origin[0] + x, origin[1] + y, side, side]])
    expected = downsample_by_factor(pixels[y : y + side, x : x + side], 32).astype(int)
    errors = []
    for level in range(len(slide.reader.level_sizes)):
        crops, readable = slide.read_boxes(box, side // 32, "box", level)
        assert readable.all()
        errors.append(np.abs(crops[0] - expected).mean())
    return max(errors)


def assert_slide_matches(path, pixels, levels=1, mpp=1.0, requested_mpp=None):
    """Assert that every level matches `pixels`, and return the reader's notes as a string."""
    with Slide(path, requested_mpp) as slide:
        assert slide.size == pixels.shape[1::-1]
        assert np.allclose(slide.spacing, mpp, rtol=1e-4)
        assert len(slide.reader.level_sizes) == levels
        assert measure_max_level_error(slide, pixels) < 2
        return " ".join(getattr(slide.reader, "notes", []))


def convert_to_ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def encode_jpeg_stream(pixels, sample_colorspace, header_colorspace):
    """Encode a 4:4:4 JPEG of RGB or YCbCr samples, whose header declares either or None."""
    samples = convert_to_ycbcr(pixels) if sample_colorspace == "YCbCr" else pixels
    stream = bytes(
        imagecodecs.jpeg8_encode(
            samples, 92, colorspace="YCbCr", outcolorspace="YCbCr", subsampling="444"
        )
    )
    jfif, rest = stream[2:20], stream[20:]
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64" + bytes(5)
    return stream[:2] + {"YCbCr": jfif, "RGB": adobe, None: b""}[header_colorspace] + rest


def set_tiff_tag(path, tag, value):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in [*tiff.pages, *(tiff.pages.first.pages or [])]:
            page.tags[tag].overwrite(value)
    return path


def write_tiff_pages(path, *contents):
    """Write a generic TIFF. Each of `contents` is (pixels, tifffile option overrides)."""
    with tifffile.TiffWriter(path) as tiff:
        for pixels, options in contents:
            defaults = {
                "tile": (TILE_PX, TILE_PX),
                "metadata": None,
            } | slides.make_resolution_options(1.0)
            tiff.write(pixels, **defaults | options)
    return path


def write_multi_image_ome_tiff(path, images):
    """Write an OME-TIFF. Each image is (name, pixels, mpp, downsample factors)."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, pixels, mpp, factors in images:
            declared = {"Name": name} | (
                {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            )
            tiff.write(pixels, tile=(TILE_PX, TILE_PX), subifds=len(factors), metadata=declared)
            for factor in factors:
                tiff.write(
                    downsample_by_factor(pixels, factor), tile=(TILE_PX, TILE_PX), subfiletype=1
                )
    return path


def write_multi_image_ome_zarr(path, images):
    """Write (name, pixels, mpp, downsample factors) `images` in bioformats2raw's layout."""
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    for index, (name, pixels, mpp, factors) in enumerate(images):
        levels = [
            (downsample_by_factor(pixels, factor), (mpp or 1) * factor) for factor in (1, *factors)
        ]
        write_multiscale(root.create_group(str(index)), levels, name, "micrometer" if mpp else None)
    return path


def write_multiscale(group, levels, name="", unit="micrometer"):
    """Write `levels` of (pixels, declared mpp) to the Zarr `group`."""
    datasets = []
    for index, (pixels, mpp) in enumerate(levels):
        group.create_array(f"s{index}", data=pixels.transpose(2, 0, 1), chunks=(3, 256, 256))
        scale = {"type": "scale", "scale": [1, mpp, mpp]}
        datasets.append({"path": f"s{index}", "coordinateTransformations": [scale]})
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": axis, "type": "space", "unit": unit} for axis in "yx"]
    group.attrs["multiscales"] = [{"name": name, "axes": axes, "datasets": datasets}]
    return group


def make_ome_xml(pixels, content="", uuid="urn:uuid:0"):
    height, width = pixels.shape[:2]
    return (
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid}"><Image>'
        f'<Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="{width}" SizeY="{height}" SizeC="3" '
        f'SizeZ="1" SizeT="1" PhysicalSizeX="1" PhysicalSizeY="1">{content}</Pixels></Image></OME>'
    )


def write_philips_tiff(path, levels, spacings_mm):
    representations = "".join(
        '<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">'
        f'"{mm}" "{mm}"</Attribute></DataObject>'
        for mm in spacings_mm
    )
    xml = (
        '<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">'
        '<Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">'
        '<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>'
        '<Attribute Name="DICOM_PIXEL_SPACING">"0.001" "0.001"</Attribute>'
        '<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE">'
        f"<Array>{representations}</Array></Attribute></DataObject></Array></Attribute></DataObject>"
    )
    first = (levels[0], {"description": xml, "software": "Philips DP v1.0"})
    return write_tiff_pages(path, first, *((level, {"subfiletype": 1}) for level in levels[1:]))


def write_leica_scn(path, scans, planes=1):
    """Write a Leica SCN file. Each scan is (pixels, origin in µm, mpp)."""
    images, contents = "", []
    macro = (make_tissue(256, 128, seed=9), (0, 0), 16)  # identified by covering the entire slide
    for pixels, (x, y), mpp in [macro, *scans]:
        height, width = pixels.shape[:2]
        size = f'sizeX="{width}" sizeY="{height}"'
        dimensions = "".join(
            f'<dimension {size} r="0" z="{z}" ifd="{len(contents) + z}"/>' for z in range(planes)
        )
        images += (
            f'<image><pixels {size}>{dimensions}</pixels><view sizeX="{width * mpp * 1000}" '
            f'sizeY="{height * mpp * 1000}" offsetX="{x * 1000}" offsetY="{y * 1000}"/>'
            f"<scanSettings><objectiveSettings><objective>{10 // mpp}</objective>"
            "</objectiveSettings><illuminationSettings><illuminationSource>brightfield"
            "</illuminationSource></illuminationSettings></scanSettings></image>"
        )
        contents += [pixels] * planes
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="4096000" sizeY="2048000">{images}</collection></scn>'
    )
    return write_tiff_pages(
        path, (contents[0], {"description": xml}), *((p, {}) for p in contents[1:])
    )


def write_ventana_bif(path, direction):
    """Write a Ventana BIF file of 2 × 2 tiles that overlap by 16 px."""
    joints = "".join(
        f'<TileJointInfo Direction="{joint_direction}" Tile1="{a}" Tile2="{b}" Confidence="100" '
        'OverlapX="16" OverlapY="16"/>'
        for joint_direction, a, b in ((direction, 1, 2), ("UP", 1, 4))
    )
    xml = (
        '<EncodeInfo><SlideInfo><iScan ScanRes="1" Magnification="10"/></SlideInfo>'
        '<SlideStitchInfo><ImageInfo AOIScanned="1" Width="256" Height="256" NumRows="2" '
        f'NumCols="2" Pos-X="0" Pos-Y="0">{joints}</ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )

    def make_page_options(description, xmp):
        return {"description": description, "extratags": [(700, "B", len(xmp), xmp.encode())]}

    return write_tiff_pages(
        path,
        (
            make_label_image(),
            make_page_options("Label Image", '<iScan ScanRes="1" Magnification="10"/>'),
        ),
        (make_tissue(512, 512), make_page_options("level=0 mag=10 quality=90", xml)),
    )


def write_ndpi(path, planes):
    """Write an NDPI file: a TIFF with 64-bit offsets. `planes` maps depth in nm to pixels."""
    content, next_ifd_offset = bytearray(b"II*\0" + bytes(8)), 4
    for depth, pixels in planes.items():
        stream, start = slides.encode_jpeg(pixels), len(content)
        content += stream + bytes(len(stream) % 2)
        values_offset = len(content)
        content += struct.pack("<2I3H", 10_000, 1, 8, 8, 8) + b"Hamamatsu\0"
        height, width = pixels.shape[:2]
        tags = [
            (256, 4, 1, width), (257, 4, 1, height), (258, 3, 3, values_offset + 8), (259, 3, 1, 7),
            (262, 3, 1, 6), (271, 2, 10, values_offset + 14), (273, 4, 1, start), (277, 3, 1, 3),
            (278, 4, 1, height), (279, 4, 1, len(stream)), (282, 5, 1, values_offset),
            (283, 5, 1, values_offset), (296, 3, 1, 3), (65420, 4, 1, 1),
            (65421, 11, 1, int(np.float32(10).view(np.int32))), (65424, 9, 1, depth),
        ]  # fmt: skip
        struct.pack_into("<Q", content, next_ifd_offset, len(content))
        content += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHIi", *t) for t in tags)
        next_ifd_offset = len(content)
        content += bytes(8 + 4 * len(tags))
    path.write_bytes(content)
    return path
