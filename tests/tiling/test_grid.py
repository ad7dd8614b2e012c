import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiling.grid import TileGrid, count_tiles_by_block
from wsi.geometry import SizePx, SpacingUm

grids = st.builds(
    TileGrid.create,
    st.builds(SizePx, st.integers(1, 9000), st.integers(1, 9000)),
    st.builds(SpacingUm, st.floats(0.2, 2), st.floats(0.2, 2)),
    st.floats(60, 300),
    st.integers(1, 16),
    st.sampled_from([0, 0.1, 0.25, 0.5, 0.75]),
)


def iter_axis_spans(grid):
    rows, columns = grid.shape
    yield grid.get_boxes(np.zeros(columns, int), np.arange(columns), clipped=True)[:, [0, 2]]
    yield grid.get_boxes(np.arange(rows), np.zeros(rows, int), clipped=True)[:, [1, 3]]


@given(grids)
def test_tiles_cover_slide_without_gaps(grid):
    for spans, side in zip(iter_axis_spans(grid), grid.slide, strict=True):
        starts, ends = spans[:, 0], spans.sum(axis=1)
        assert starts[0] == 0 and ends[-1] == side and (ends > starts).all()
        assert (starts[1:] <= ends[:-1]).all() if grid.overlap else (starts[1:] == ends[:-1]).all()


@given(grids)
def test_tile_origins_round_trip_through_cells(grid):
    for axis, spans in enumerate(iter_axis_spans(grid)):
        cells = np.arange(len(spans)) * grid.stride_cells
        assert np.abs(spans[:, 0] - cells * grid.cell_px[axis]).max() < 1
        # Cells narrower than a pixel share their first pixel, which leads to the first of them.
        all_edges = np.arange(cells[-1] + 1) * grid.tile[axis] // grid.tile_cells
        expected = cells if grid.cell_px[axis] >= 1 else all_edges.searchsorted(spans[:, 0])
        assert (np.ceil(spans[:, 0] / grid.cell_px[axis] - 1e-9) == expected).all()


def test_tile_size_follows_spacing_per_axis():
    grid = TileGrid.create(SizePx(5000, 5000), SpacingUm(0.2527, 0.5), 96)
    assert grid.tile == (380, 192)


@pytest.mark.parametrize("overlap", [0.25, 0.5, 0.75])
@pytest.mark.parametrize("cells", [3, 6, 7, 16])
def test_common_overlaps_are_exact(overlap, cells):
    assert TileGrid.create(SizePx(999, 999), SpacingUm(1, 1), 96, cells, overlap).overlap == overlap


@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 9))
def test_blocks_partition_selected_tiles(rows, columns, side):
    selected = np.random.default_rng(rows).random((rows, columns)) < 0.2
    visit_counts = np.zeros(selected.shape, int)
    for block, count in count_tiles_by_block(selected, side).items():
        assert count == selected[block.window].sum() > 0
        visit_counts[block.get_positions(selected[block.window])] += 1
    assert (visit_counts == selected).all()
