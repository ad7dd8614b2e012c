import numpy as np
import psutil
import pytest
import tifffile
from distributed import Client

from tests.support import slides
from tests.support.outputs import build_command, build_model_options
from tests.support.resource_usage import measure_command
from wsi.slide import Slide

pytestmark = pytest.mark.slow

SIDE_PX = 60_000


def write_large_tiff(path, sub_levels):
    tissue, background = (
        slides.encode_jpeg(p)
        for p in (slides.make_section()[96:352, 96:352], slides.make_background(256, 256))
    )
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for factor in (1, 4, 16)[: 1 + sub_levels]:
            slides.write_tiles(
                file,
                lambda x, y, factor=factor: tissue if min(x, y) * factor >= 57_344 else background,
                *[SIDE_PX // factor] * 2,
                mpp=0.25 * factor,
                **{"subifds": sub_levels} if factor == 1 else {"subfiletype": 1},
            )
    return path


@pytest.mark.parametrize("sub_levels", [0, 2], ids=["one level", "SubIFDs"])
def test_60000_px_tiff_needs_under_1_gb(model_pair, tmp_path, sub_levels):
    path = write_large_tiff(tmp_path / "a.tiff", sub_levels)
    assert len(Slide(path).reader.level_sizes) == 1 + sub_levels
    usage = measure_command(
        build_command(
            "run", path, "-o", tmp_path / "out", "--workers", 1, *build_model_options(model_pair)
        )
    )
    assert usage.exit_status == 0 and usage.largest_process_bytes < 1e9


def test_worker_memory_is_constant_over_200_slides(run, scheduler, tmp_path):
    source = slides.write_svs_slide(tmp_path / "source.svs", slides.make_section()[96:288, 192:384])
    sizes = []
    with Client(scheduler, set_as_default=False) as client:
        for name, count in (("warm", 20), ("many", 180)):
            (tmp_path / name).mkdir()
            for index in range(count):
                (tmp_path / name / f"{index}.svs").write_bytes(source.read_bytes())
            assert run(tmp_path / name, tmp_path / f"{name}-out").all_done
            workers = client.run(lambda: psutil.Process().memory_info().rss)
            sizes.append(
                [psutil.Process().memory_info().rss, *(workers[w] for w in sorted(workers))]
            )
    assert np.diff(sizes, axis=0).max() < 40e6
