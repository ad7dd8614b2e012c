"""Attribution on vision transformers: a DINOv2-S head on BCSS, and class-token methods.

`validation.py` measures the bundled pair on BCSS.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import get_directories, print_table
from explain import faithfulness
from explain.ensemble import Ensemble
from explain.heatmap_scale import add_heatmap_spec
from explain.runtime.torch_runtime import TorchRuntime
from models.bundle.card import ModelCard
from models.bundle.loader import find_bundles
from models.bundle.preprocessing import Pixels, read_image
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import compute_standardization
from models.importing.foundation_models import open_encoder
from models.networks.classifier import Classifier
from models.networks.frozen_encoder import create_frozen_classifier
from models.networks.weights import load_classifier
from models.training.linear_probe import PRIOR_LOGIT_VARIANCE
from scripts.bundled.dataset import WindowSampler, read_fields
from slidemaps.images.heatmap_metrics import build_mosaic

BCSS_TILE_PX, BCSS_STRIDE_PX, MIN_CLASS_FRACTION = 224, 75, 0.75
MOSAIC_COUNT, MOSAIC_PX, TRAINING_WINDOWS = 24, 112, 200
HEADER = ["model", "method", "tiles", "pixel AUC (random)", "deletion (random)"]

Rows = dict[str, list[list[float]]]


def load_dinov2(side_px: int, pooling: str) -> tuple[Classifier, ModelCard]:
    encoder = open_encoder("dinov2-small")
    options = encoder.record.options | {"global_pool": pooling}
    card = ModelCard(
        name="dinov2-small",
        architecture=encoder.network.architecture,
        encoder=encoder.record.model_copy(update={"options": options}),
        class_names=["benign", "malignant"],
        malignant_classes=["malignant"],
        logit_count=1,
        tile_px=side_px,
        input_px=side_px,
        spacing_um_px=1,
        mean=encoder.network.mean_and_std[0],
        std=encoder.network.mean_and_std[1],
    )
    classifier = create_frozen_classifier(card, encoder.weights)
    return classifier, add_heatmap_spec(classifier, card, None)


def fit_head(classifier: Classifier, embeddings: Floats, labels: np.ndarray) -> None:
    """Fit the head with the regularization of `train --encoder`."""
    center, scale = compute_standardization(embeddings)
    regression = LogisticRegression(
        alpha=len(center) / PRIOR_LOGIT_VARIANCE, class_weight="balanced", max_iter=1000
    ).fit((embeddings - center) / scale, labels)
    weights, head = regression.coef_ / scale, classifier.network.head
    head.weight.copy_(torch.from_numpy(weights))
    head.bias.copy_(torch.from_numpy(regression.intercept_ - weights @ center))


def compute_gradient_rollout(classifier: Classifier, tile: Pixels) -> Floats:
    """Roll out the positive part of gradient × attention, as Chefer et al. 2021 do."""
    vit, attentions, hooks = classifier.network, [], []
    for block in vit.blocks:
        block.attn.fused_attn = False
        hooks.append(block.attn.attn_drop.register_forward_hook(lambda *a: attentions.append(a[2])))
    logit = vit(classifier.normalize(torch.from_numpy(tile[None])).requires_grad_()).sum()
    relevance = torch.eye(attentions[0].shape[-1])
    for attention, gradient in zip(attentions, torch.autograd.grad(logit, attentions), strict=True):
        relevance = relevance + (attention.detach() * gradient)[0].clamp(0).mean(0) @ relevance
    for hook in hooks:
        hook.remove()
    return relevance[0, vit.num_prefix_tokens :].view(vit.patch_embed.grid_size).numpy()


def score_maps(
    runtime: TorchRuntime, tile: Pixels, region: Floats, maps: dict[str, Floats], rows: Rows
) -> None:
    """Append each map's pixel AUC and deletion area to `rows`, and those of a random map."""
    cells = len(next(iter(maps.values())))
    noise = np.random.default_rng(len(rows["random"])).random((cells, cells))
    covered = faithfulness.resample_regions(region[None], cells)
    eraser = faithfulness.TileEraser(Ensemble([runtime.card]), [runtime], tile, None)
    for method, values in (maps | {"random": noise}).items():
        [auc] = faithfulness.compute_pixel_aucs(values[None], covered, 1 - covered)
        ranks = np.argsort(-values, axis=None).argsort().reshape(values.shape)
        rows[method].append([auc, faithfulness.compute_curve_area(eraser.delete_cells([0], ranks))])


def format_rows(model: str, rows: Rows) -> list[list[object]]:
    at_random = np.mean(rows.pop("random"), axis=0)
    return [
        [model, method, len(values)]
        + [f"{a:.3f} ({b:.3f})" for a, b in zip(np.mean(values, axis=0), at_random, strict=True)]
        for method, values in rows.items()
    ]


def cut_region(pixels: np.ndarray, stride_px: int) -> np.ndarray:
    tops, lefts = (range(0, side - BCSS_TILE_PX + 1, stride_px) for side in pixels.shape[:2])
    return np.stack([pixels[y:, x:][:BCSS_TILE_PX, :BCSS_TILE_PX] for y in tops for x in lefts])


def evaluate_bcss() -> list[list[object]]:
    """Score the mixed tiles of each region with a head that is fitted on the other two."""
    classifier, card = load_dinov2(BCSS_TILE_PX, "token_avg")
    runtime, regions, training = TorchRuntime(classifier, card), [], []
    for path in sorted((get_directories()[1] / "data/bcss").glob("*.jpg")):
        mask = np.asarray(Image.open(path.parent / f"masks/{path.stem}.png")) > 0
        regions.append((pixels := np.asarray(read_image(path)), mask))
        fractions = cut_region(mask, BCSS_STRIDE_PX).mean(axis=(1, 2))
        is_pure = np.maximum(fractions, 1 - fractions) >= MIN_CLASS_FRACTION
        embeddings = runtime(cut_region(pixels, BCSS_STRIDE_PX)[is_pure]).embeddings
        training.append((embeddings, fractions[is_pure] > 0.5))
    rows: Rows = defaultdict(list)
    for index, region in enumerate(regions):
        others = training[:index] + training[index + 1 :]
        fit_head(classifier, *map(np.concatenate, zip(*others, strict=True)))
        tiles, masks = (cut_region(image, BCSS_TILE_PX) for image in region)
        for tile in np.flatnonzero(faithfulness.is_mixed(masks, ~masks)):
            scores = runtime(tiles[[tile]])
            maps = {"attribution": scores.class_maps[0, ..., 0], "rollout": scores.maps[0]}
            score_maps(runtime, tiles[tile], masks[tile], maps, rows)
    return format_rows("DINOv2-S on BCSS", rows)


def sample_windows(split: str, side_px: int, labels: Sequence[bool]) -> Pixels:
    fields, rng = read_fields(get_directories()[1] / "data", split), np.random.default_rng(0)
    sampler, is_malignant = WindowSampler(fields), fields["is_malignant"].to_numpy()
    return np.stack([sampler.sample_crop(side_px, rng, is_malignant == x)[0] for x in labels])


def evaluate_mosaics(classifier: Classifier, card: ModelCard) -> list[list[object]]:
    """Compare the methods for a class-token head on mosaics of validation images."""
    runtime, rows = TorchRuntime(classifier, card), defaultdict(list)
    windows = sample_windows("valid", card.input_px, [True, False, False, False] * MOSAIC_COUNT)
    for index, (target, *others) in enumerate(np.split(windows, MOSAIC_COUNT)):
        tile, region = build_mosaic(target, np.stack(others), index % 4, keeps_scale=True)
        scores = runtime(tile[None])
        maps = {
            "direct logit attribution": scores.class_maps[0, ..., 0],
            "gradient-weighted rollout": compute_gradient_rollout(classifier, tile),
            "rollout": scores.maps[0],
        }
        score_maps(runtime, tile, region, maps, rows)
    return format_rows(card.name, rows)


def compare_class_token_methods() -> list[list[object]]:
    classifier, card = load_dinov2(MOSAIC_PX, "token")
    labels = np.arange(TRAINING_WINDOWS) % 2 == 1
    windows = sample_windows("train", MOSAIC_PX, labels.tolist())
    fit_head(classifier, TorchRuntime(classifier, card)(windows).embeddings, labels)
    [vit] = find_bundles("breast-vit-tiny")
    as_imported = {"patch_head": False, "context_px": 0, "tile_px": vit.card.input_px}
    vit_card = vit.card.model_copy(update=as_imported)
    return evaluate_mosaics(classifier, card) + evaluate_mosaics(load_classifier(vit), vit_card)


if __name__ == "__main__":
    for name, part in {"class-token": compare_class_token_methods, "bcss": evaluate_bcss}.items():
        if name in sys.argv[3:] or not sys.argv[3:]:
            print_table(HEADER, part())
