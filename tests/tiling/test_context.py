import numpy as np
import pytest

from tests.support import slides
from tiling.grid import TileGrid
from tiling.tile_reader import TileSource, read_context
from wsi.slide import Slide

PIXELS = np.random.default_rng(0).integers(40, 256, (500, 580, 3), np.uint8)


def read_windows(path, positions, margin_px=130, overlap=0, **options):
    with Slide(path) as slide:
        grid = TileGrid.create(slide.size, slide.spacing, 96, 6, overlap)
        source = TileSource(path, None, grid, 96, margin_px=margin_px, **options)
        pixels, corners, readable = read_context(source, slide, *np.transpose(positions))
    origins, side_px = np.round(corners * 96).astype(int) - margin_px, 96 + 2 * margin_px
    return np.stack([pixels[y : y + side_px, x : x + side_px] for y, x in origins]), readable


@pytest.mark.parametrize("size_px", [(500, 580), (96, 96), (40, 200)])
def test_context_is_mirrored_beyond_slide_edges(tmp_path, size_px):
    pixels = PIXELS[: size_px[0], : size_px[1]]
    path = slides.write_tiff(tmp_path / "a.tiff", pixels)
    padded = np.pad(pixels, [(130, 226), (130, 226), (0, 0)], mode="symmetric")
    for row, column in np.ndindex(*(-(-side // 96) for side in size_px)):
        [window], [is_readable] = read_windows(path, [(row, column)])
        assert is_readable and (window == padded[96 * row :, 96 * column :][:356, :356]).all()


def test_resampled_window_is_independent_of_batch(tmp_path):
    path = slides.write_tiff(tmp_path / "a.tiff", PIXELS // 2, mpp=0.73)
    positions = np.argwhere(np.ones((4, 5)))
    together, _ = read_windows(path, positions)
    assert together.max() < 200  # no white from beyond the edge
    for position, expected in zip(positions[::3], together[::3], strict=True):
        assert (read_windows(path, [position])[0] == expected).all()
    assert (read_windows(path, [(2, 4), (3, 3)], overlap=0.5)[0][0] == together[7]).all()


def test_corrupt_context_is_white_and_tile_stays_readable(tmp_path):
    path = slides.corrupt_tile(slides.write_svs_slide(tmp_path / "a.svs", slides.make_section()), 0)
    (_, adjacent), readable = read_windows(path, [(1, 1), (1, 3)])
    assert readable.tolist() == [False, True]
    assert (adjacent[130:226, :100] == 255).all() and adjacent.min() > 20


def test_black_fill_in_context_is_whitened(tmp_path):
    pixels = PIXELS.copy()
    pixels[:, :97] = 0  # one column of it lies in the next patch
    [window], _ = read_windows(
        slides.write_tiff(tmp_path / "a.tiff", pixels), [(2, 2)], has_black_fill=True
    )
    assert (window[:, :35] == 255).all() and window.min() >= 40
