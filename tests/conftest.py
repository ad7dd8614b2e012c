import functools
import gc
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # as in the CLI: imports allocate millions of objects and free few


@pytest.hookimpl(trylast=True)  # after `-m` has deselected tests
def pytest_collection_modifyitems(items):
    """Run files with the most slow tests first, so that xdist workers finish together."""
    test_counts = Counter(item.path for item in items)
    slow_counts = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow_counts[item.path], -test_counts[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # later garbage collections skip the imported modules


def pytest_unconfigure():
    gc.unfreeze()  # nanobind extensions would print the frozen objects as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory):
    """Keep the tests' compiled models and keys out of the user's directories."""
    with pytest.MonkeyPatch.context() as patch:
        if "SLIDEMAPS_CACHE" not in os.environ:
            base_directory = tmp_path_factory.getbasetemp()
            shared_directory = (
                base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
            )
            patch.setenv("SLIDEMAPS_CACHE", str(shared_directory / "cache"))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def in_process_export():
    """Export a single model to ONNX in this process, which saves importing torch again.

    Several models at once, dask workers and the CLI still use the exporter subprocess.
    """
    from explain.runtime import graph_cache

    export_missing = graph_cache._export_missing

    def export_in_process(missing):
        from explain.runtime.onnx_export import export_bundle

        [(graph, bundle)] = missing.items()
        export_bundle(bundle.directory, graph)

    def export_graphs(missing):
        with pytest.MonkeyPatch.context() as patch:
            if len(missing) == 1:
                patch.setattr(graph_cache, "_export_in_subprocess", export_in_process)
            export_missing(missing)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_cache, "_export_missing", export_graphs)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SLIDEMAPS_TEST_DATA"):
        pytest.skip("SLIDEMAPS_TEST_DATA is not set to a directory of real data")
    return Path(os.environ["SLIDEMAPS_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def model_pair(tmp_path_factory, graph_cache):
    """A tiny CNN and a tiny ViT that classify dark tissue as malignant."""
    from explain.runtime.graph_cache import ensure_graphs
    from tests.support import bundles

    saved_bundles = bundles.save_darkness_pair(tmp_path_factory.mktemp("models"))
    ensure_graphs(saved_bundles)
    return [bundle.directory for bundle in saved_bundles]


@pytest.fixture(scope="session")
def scheduler(model_pair):
    """A shared cluster, because starting one takes longer than most runs."""
    from tests.support.clusters import start_external_cluster

    with start_external_cluster(model_pair[0].parent, worker_count=2) as address:
        yield address


@pytest.fixture(scope="session")
def run(model_pair, scheduler):
    import slidemaps

    return functools.partial(slidemaps.run, model=model_pair, scheduler=scheduler)


@pytest.fixture(scope="session")
def cohort_output(run, model_pair, tmp_path_factory):
    """Results of every kind. Copy them before changing them."""
    from tests.support.cohort import map_cohort

    return map_cohort(run, model_pair, tmp_path_factory.mktemp("cohort"))
