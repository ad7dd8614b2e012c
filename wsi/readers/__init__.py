"""Choose a slide's reader by its content. Readers are imported on use, as some import slowly.

Each file has one reader: when that refuses it, no other is tried.
"""

from contextlib import ExitStack
from pathlib import Path

import openslide

from wsi.errors import SlideError, StorageError
from wsi.files import is_dicom, is_zarr, list_series_files, open_for_random_access
from wsi.readers.base import Reader, retry_on_io_error
from wsi.readers.openslide_reader import CONVERSION_HINT, OpenSlideReader
from wsi.readers.raster_reader import IMAGE_SIGNATURES, open_raster_image
from wsi.readers.tiff_io import TIFF_SIGNATURES
from wsi.readers.tiff_reader import open_tiff_slide

_CZI_SIGNATURE = b"ZISRAWFILE"


def open_reader(path: Path) -> Reader:
    return retry_on_io_error(path, lambda: _open_with_slide_errors(path))


def _open_with_slide_errors(path: Path) -> Reader:
    try:
        return open_reader_once(path)
    except (StorageError, MemoryError):
        raise
    except SlideError as error:
        raise SlideError(f"{path} {error}") from error
    # Drop the cause, so that these two are not retried as I/O errors.
    except (FileNotFoundError, NotADirectoryError) as error:
        raise SlideError(f"{error.filename or path} does not exist; check the path") from None
    except PermissionError:
        raise SlideError(f"{path} cannot be read; check its permissions") from None
    except Exception as error:  # each library raises different errors for a corrupt file
        raise SlideError(f"{path} cannot be opened ({error}); copy or export it again") from error


def open_reader_once(path: Path) -> Reader:
    """Open a reader without retrying or translating errors."""
    with ExitStack() as open_files:
        reader = _open_by_format(path, open_files)
        reader.open_files.push(open_files.pop_all())
    reader.notes = list(dict.fromkeys(reader.notes))  # levels and scans repeat one another's
    return reader


def _open_by_format(path: Path, open_files: ExitStack) -> Reader:
    if is_zarr(path):
        from wsi.readers.ome_zarr_reader import open_zarr_slide

        return open_zarr_slide(path)
    if path.is_dir() or is_dicom(path):
        from wsi.readers.dicom_reader import open_dicom_slide

        return open_dicom_slide(list_series_files(path), open_files)
    with open_for_random_access(path) as file:
        header = file.read(len(_CZI_SIGNATURE))
    if not header:
        raise SlideError("is empty; copy it again")
    for signature in IMAGE_SIGNATURES:
        # A MIRAX index file is itself a JPEG, of the preview.
        if header.startswith(signature) and path.suffix.lower() != ".mrxs":
            return open_raster_image(path, signature, open_files)
    if header.startswith(TIFF_SIGNATURES):
        return open_tiff_slide(path, open_files)
    if openslide.OpenSlide.detect_format(path):
        return OpenSlideReader(path)
    if header == _CZI_SIGNATURE:
        raise SlideError(f"is a Zeiss CZI file that OpenSlide does not know; {CONVERSION_HINT}")
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"needs its MIRAX data directory {path.stem!r} beside it; copy that too")
    raise SlideError(
        "is not a slide in any known format; give an SVS, NDPI, TIFF, DICOM or similar file"
    )
