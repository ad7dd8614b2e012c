"""Read and compare what a run wrote."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import shapely

EXECUTABLE = str(Path(sys.executable).with_name("slidemaps"))


def build_command(*arguments):
    return [EXECUTABLE, *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, **options)


def build_model_options(directories):
    return [part for directory in directories for part in ("--model", str(directory))]


def hash_outputs(output_directory):
    """Hash every output file, ignoring timings and dates, which differ between equal runs."""
    hashes = {}
    for path in sorted(output_directory.rglob("*")):
        if path.is_file() and ".slidemaps" not in path.relative_to(output_directory).parts:
            content = path.read_bytes()
            if path.name == "summary.json":
                content = repr(json.loads(content) | {"seconds": None}).encode()
            if b"apped" in content:  # far faster than the regular expression
                content = re.sub(rb"(Mapped on|mapped_on)\D{0,20}[\d-]{10}", b"", content)
            hashes[path.relative_to(output_directory).as_posix()] = hashlib.sha256(
                content
            ).hexdigest()
    return hashes


def read_features(path):
    def reject_constant(constant):
        raise AssertionError(f"{path} contains the non-JSON constant {constant}")

    return json.loads(path.read_text("utf-8"), parse_constant=reject_constant)["features"]


def read_shapes(path, class_name):
    return [
        shapely.geometry.shape(feature["geometry"])
        for feature in read_features(path)
        if feature["properties"].get("classification", {}).get("name") == class_name
    ]


def select_tiles_inside(tiles, area):
    boxes = shapely.box(tiles.x, tiles.y, tiles.x + tiles.width, tiles.y + tiles.height)
    return tiles[shapely.covers(area, boxes)]
