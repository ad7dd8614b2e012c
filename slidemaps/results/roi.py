"""The regions of interest of a run, stored as a group of the tile store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import shapely
import zarr

from wsi.annotations import Area

_GROUP = "roi"


def write_roi(tile_store: Path, areas: Iterable[Area]) -> None:
    polygons = [
        {"title": area.title, "names": list(area.names), "wkb": area.geometry.wkb_hex}
        for area in areas
    ]
    store = zarr.storage.LocalStore(tile_store / _GROUP)
    zarr.open_group(store, mode="w", zarr_format=2, attributes={"outlines": polygons})


def read_roi(tile_store: Path) -> list[Area]:
    if not (tile_store / _GROUP).is_dir():
        return []
    store = zarr.storage.LocalStore(tile_store / _GROUP)
    polygons: Any = zarr.open_group(store, mode="r", zarr_format=2).attrs["outlines"]
    return [
        Area(shapely.from_wkb(polygon["wkb"]), tuple(polygon["names"]), title=polygon["title"])
        for polygon in polygons
    ]
