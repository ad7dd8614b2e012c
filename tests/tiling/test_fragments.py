"""Tissue fragments and their lengths, on masks of known shapes with 8 µm pixels."""

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import affinity

from tiling.measurements import (
    DEBRIS,
    TissueAreas,
    TissueFragments,
    TissueLengths,
    extract_polygons,
    sort_in_reading_order,
)
from wsi.geometry import SizePx, SpacingUm

SLIDE = SizePx(6000, 6000)
Y, X = np.indices((750, 750)) * 8 + 4


def make_tissue_areas(*shapes):
    union, tissue = shapely.union_all(shapes), np.zeros(X.shape, bool)
    left, top, right, bottom = (int(edge_px // 8) for edge_px in union.bounds)
    near = np.s_[top : bottom + 1, left : right + 1]
    tissue[near] = shapely.contains_xy(union, X[near], Y[near])
    return TissueAreas(SpacingUm(1, 1), tissue, SizePx(8, 8))


def make_arc(from_deg, to_deg, radius_um=2000):
    angles = np.radians(np.linspace(from_deg, to_deg, 200))
    return shapely.LineString(3000 + radius_um * np.column_stack([np.cos(angles), np.sin(angles)]))


def make_band(line, width_um=600):
    return line.buffer(width_um / 2, cap_style="flat")


def test_tilted_microarray_is_numbered_by_row():
    spots = [
        affinity.rotate(shapely.Point(x, y).buffer(300), 8, origin=(3000, 3000))
        for y in (1500, 2400, 3300)
        for x in range(700, 5400, 900)
        if (x, y) != (2500, 2400)
    ]
    fragments = TissueFragments(make_tissue_areas(*spots, shapely.box(100, 5000, 200, 5100)), SLIDE)
    assert list(fragments.polygons) == [*range(1, len(spots) + 1), DEBRIS]
    assert all(fragments.polygons[n].contains(spot) for n, spot in enumerate(spots, 1))


def test_reading_order_handles_horizontal_and_vertical_cores():
    horizontal = [(300, 0, 5000, 1500), (0, 700, 4800, 2200), (200, 1400, 5100, 2900)]
    vertical = [(top, left, bottom, right) for left, top, right, bottom in horizontal]
    assert sort_in_reading_order(horizontal) == sort_in_reading_order(vertical) == [0, 1, 2]


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_fragments_partition_tissue(seed):
    rng = np.random.default_rng(seed)
    tissue = rng.random((41, 53)) < rng.choice([0, 0.002, 0.01, 0.03, 0.3])
    areas = TissueAreas(SpacingUm(1, 2), tissue, SizePx(8, 4))
    polygons = TissueFragments(areas, SizePx(53 * 8, 41 * 4)).polygons.values()
    assert sum(map(areas.measure_total_mm2, polygons)) == pytest.approx(tissue.sum() * 64e-6)
    assert shapely.is_valid(list(polygons)).all()


def test_tile_is_assigned_to_fragment_with_most_tissue():
    fragments = TissueFragments(
        make_tissue_areas(shapely.box(0, 0, 800, 800), shapely.box(1000, 0, 1800, 800)), SLIDE
    )
    tiles = np.array([[x, 0, 320, 320] for x in (0, 700, 780, 1400)])
    assert fragments.assign_tiles(tiles).tolist() == [1, 1, 2, 2]


def measure_core(core, *foci):
    areas = make_tissue_areas(core)
    [polygon] = TissueFragments(areas, SLIDE).polygons.values()
    return TissueLengths(areas).measure_axial(
        polygon, extract_polygons(shapely.intersection(foci, polygon))
    )


@pytest.mark.parametrize("angle_deg", [0, 27, 45, 90, 160])
def test_straight_core_lengths_are_rotation_invariant(angle_deg):
    core = shapely.box(500, 2700, 5500, 3300)
    # Two side by side that overlap in length, and one that overhangs the core's end.
    foci = [(1000, 2500, 2000, 2900), (1500, 3100, 2500, 3500), (5000, 2500, 5800, 3500)]
    rotated = (
        affinity.rotate(shape, angle_deg, origin=(3000, 3000))
        for shape in (core, *(shapely.box(*focus) for focus in foci))
    )
    assert measure_core(*rotated) == pytest.approx((5, 2, 4.5), abs=0.025)


@pytest.mark.parametrize("sweep_deg", [60, 120, 180, 270])
def test_curved_core_lengths_follow_centerline(sweep_deg):
    core, focus = make_arc(20, 20 + sweep_deg), make_arc(20 + sweep_deg / 4, 20 + sweep_deg * 3 / 4)
    total_mm, covered_mm, spanned_mm = measure_core(make_band(core), make_band(focus, 900))
    assert covered_mm == spanned_mm == pytest.approx(focus.length / 1000, rel=0.015)
    # The line leaves the core a little askew, so the corners of its ends add some length.
    assert total_mm == pytest.approx(core.length / 1000, abs=0.15)


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_axial_lengths_are_ordered(seed):
    rng = np.random.default_rng(seed)
    path = shapely.LineString(3000 + rng.normal(0, 350, (rng.integers(2, 9), 2)).cumsum(axis=0) / 2)
    foci = shapely.union_all(shapely.buffer(shapely.points(path.coords), 150))
    total_mm, covered_mm, spanned_mm = measure_core(path.buffer(rng.uniform(9, 200)), foci)
    assert 0 < covered_mm <= spanned_mm <= total_mm <= path.length / 1000 + 0.5


def test_longest_focus_counts_only_tissue():
    lengths = TissueLengths(make_tissue_areas(shapely.box(1000, 1000, 4000, 1400)))
    inside, overhanging = shapely.box(1200, 1100, 1600, 1300), shapely.box(3700, 0, 6000, 3000)
    assert lengths.measure_longest_mm(np.array([inside])) == pytest.approx(np.hypot(0.4, 0.2))
    assert lengths.measure_longest_mm(np.array([inside, overhanging])) == pytest.approx(
        0.5, abs=0.016
    )
    assert lengths.measure_longest_mm(np.array([])) == 0
