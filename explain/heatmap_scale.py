"""Fill in a new model's heatmap method, grid and display scale, and a dense model's halo."""

import numpy as np

from explain.methods.explainers import make_probe_tiles, require_footprint
from explain.runtime.tensors import crop_to_tile
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.card import Heatmap, ModelCard
from models.bundle.preprocessing import Pixels
from models.errors import ModelError
from models.networks.classifier import Classifier

_DISPLAY_PERCENTILE = 99
# Without samples: a Grad-CAM sums to about its logit, and a Rollout to just under one.
_DEFAULT_PEAK_TIMES_CELLS = {"gradcam": 12.0, "rollout": 3.0, "none": 1.0}


def add_heatmap_spec(classifier: Classifier, card: ModelCard, samples: Pixels | None) -> ModelCard:
    """Return `card` with its heatmap fields set. `samples` are windows that set the scale."""
    if card.dense:  # it cannot run until its card has its cells and halo
        footprint = require_footprint(classifier, card)
        cells = _count_cells_per_tile(card, card.input_px / footprint.cell_px)
        heatmap = Heatmap(method="gradcam", cells=cells, display_max=1)
        card = card.model_copy(update={"heatmap": heatmap, "halo_px": footprint.halo_px})
    runtime = TorchRuntime(classifier, card)
    window_maps = runtime(make_probe_tiles(card).numpy() if samples is None else samples).maps
    window_cells = window_maps.shape[-1]
    cells, maps = _count_cells_per_tile(card, window_cells), crop_to_tile(card, window_maps)
    display_max = _DEFAULT_PEAK_TIMES_CELLS[runtime.method] / max(1, window_cells) ** 2
    if samples is not None and (maps > 0).any():
        display_max = float(np.percentile(maps[maps > 0], _DISPLAY_PERCENTILE))
    heatmap = Heatmap(method=runtime.method, cells=cells, display_max=display_max)
    return card.model_copy(update={"heatmap": heatmap})


def _count_cells_per_tile(card: ModelCard, window_cells: float) -> int:
    context_cells, remainder = divmod(window_cells * card.context_px, card.window_px)
    if remainder or window_cells % 1:
        raise ModelError(
            f"the heatmap of {card.name} has cells of {card.window_px / window_cells:.4g} px, so a "
            f"{card.tile_px} px tile with {card.context_px} px of context is not a whole number "
            "of them; make both multiples of a cell"
        )
    return int(window_cells - 2 * context_cells)
