"""Optimized variants of a dense graph, on small networks written in ONNX."""

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st

from explain.runtime.dense_graphs import DenseGraphs
from explain.runtime.onnx_runtime import open_session
from models.bundle.card import Heatmap
from tests.support.bundles import make_dense_card

CELL_PX, HALO_CELLS = 4, 5
CARD = make_dense_card().model_copy(
    update={
        "halo_px": CELL_PX * HALO_CELLS,
        "heatmap": Heatmap(method="gradcam", cells=96 // CELL_PX, display_max=1),
    }
)


def write_network(path, kernel=3, dilation=1, activation="Relu"):
    """A strided convolution, a pooling and a residual block."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]>
        dense (uint8[n, h, w, 3] tiles) => (float[] logits, float[] maps, float[] embeddings) {{
            floats = Cast<to = 1>(tiles)
            planes = Transpose<perm = [0, 3, 1, 2]>(floats)
            stem = Conv<kernel_shape = {[kernel] * 2}, pads = {[kernel // 2] * 4},
                strides = [2, 2]>(planes, first)
            active = {activation}(stem)
            pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(active)
            branch = Conv<kernel_shape = [3, 3], pads = {[dilation] * 4},
                dilations = {[dilation] * 2}>(pooled, second)
            features = Add(branch, pooled)
            maps = Transpose<perm = [0, 2, 3, 1]>(branch)
            logits = Identity(maps)
            embeddings = Transpose<perm = [0, 2, 3, 1]>(features)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in (("first", (4, 3, kernel, kernel)), ("second", (4, 4, 3, 3))):
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)
    return path


def compute_embeddings(graph, image):
    return open_session(graph, 1, is_dense=True).run(None, {"tiles": image[None]})[2][0]


@settings(max_examples=12, deadline=None)
@given(
    st.sampled_from([1, 3, 7]),
    st.integers(1, 3),
    st.sampled_from(["Relu", "Softsign"]),  # the second is of a kind that is not trimmed
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
)
def test_trimming_preserves_cells_inside_halo(
    tmp_path_factory, kernel, dilation, activation, cells
):
    original = write_network(
        tmp_path_factory.mktemp("graph") / "plain.onnx", kernel, dilation, activation
    )
    shape = (*(CELL_PX * (side + 2 * HALO_CELLS) for side in cells), 3)
    image = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    expected = compute_embeddings(original, image)[HALO_CELLS:-HALO_CELLS, HALO_CELLS:-HALO_CELLS]
    expected = np.pad(expected, [(HALO_CELLS, HALO_CELLS)] * 2 + [(0, 0)])
    actual = compute_embeddings(DenseGraphs(original, CARD).build_trimmed(), image)
    assert np.abs(actual - expected).max() < 1e-5 * np.abs(expected).max()


def test_variant_that_changes_cells_is_rejected(tmp_path):
    """This network's receptive field exceeds its halo, so padding affects its output."""
    graphs = DenseGraphs(write_network(tmp_path / "plain.onnx", dilation=HALO_CELLS + 1), CARD)
    assert graphs.build_trimmed() is None and graphs.build_periodic() is None
