"""Bundle the trained networks: heatmap scale, references, calibration and int8 validation.

Usage: python -m scripts.bundled.finalize DATA STAGES TARGET
"""

import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from explain.ensemble import Ensemble
from explain.heatmap_scale import add_heatmap_spec
from explain.precision.selection import CHECKED_TILES, add_int8_check
from explain.runtime_factory import open_runtime
from models.bundle.card import ModelCard
from models.bundle.loader import CARD_FILE, Bundle, serialize_card
from models.bundle.preprocessing import Pixels, resize_image
from models.bundle.reference_embeddings import MAX_REFERENCES
from models.bundle.stain_colors import compute_hue_range
from models.data.datasets import Split
from models.devices import count_cpus
from models.errors import ModelError
from models.networks.classifier import Classifier
from models.networks.weights import save_bundle
from models.training.calibration import (
    LabeledTiles,
    calibrate_on_tiles,
    fit_confident_ranges,
    label_tiles,
    reweight_labels,
)
from scripts.bundled.dataset import (
    BIOPSY_HALVES,
    WindowSampler,
    augment_appearance,
    compute_sampling_weights,
    read_fields,
)
from scripts.bundled.networks import NETWORKS
from slidemaps.images.scoring import ImageScorer
from slidemaps.modeling.finalization import add_palette, add_references
from slidemaps.modeling.provenance import PROVENANCE_FILE, TrainingProvenance, TrainingRecord

# Slides hold far less tumour than training does: 8 of the 70 labelled mm² of the biopsies.
_PREVALENCE = 8 / 70
_PCAM_VALIDATION_TILES = 300
_SCALE_WINDOWS = 96
_PCAM_TUMOR_REFERENCES = 200


def finalize_bundle(
    classifier: Classifier,
    card: ModelCard,
    train: pd.DataFrame,
    valid: pd.DataFrame,
    directory: Path,
    is_ablation: bool,
) -> tuple[Bundle, LabeledTiles]:
    """Finalize one network. An ablation is never shipped, so it skips int8 validation."""
    classifier.half().float()  # measure the weights as they will be stored
    train_windows = _sample_reference_windows(card, train)
    held_out = _sample_windows(card, valid, CHECKED_TILES // (8 if is_ablation else 2))
    card = add_heatmap_spec(classifier, card, held_out[:_SCALE_WINDOWS])
    unaugmented = _sample_windows(card, train, MAX_REFERENCES)
    card = card.model_copy(update={"colours": compute_hue_range(unaugmented)})
    card = add_palette(card, unaugmented, held_out)
    with tempfile.TemporaryDirectory() as scratch:
        raw = save_bundle(Path(scratch), classifier, card, half=True)
        tiles = _score_validation_tiles(raw, valid)
        runtime = open_runtime(raw, "cpu", count_cpus())
        card, references = add_references(runtime, card, train_windows, held_out)
    slide_weights = reweight_labels(tiles.weights, tiles.labels == 1, _PREVALENCE)
    card = calibrate_on_tiles(card, tiles._replace(weights=slide_weights))
    bundle = save_bundle(directory, classifier, card, half=True, references=references)
    if is_ablation:
        return bundle, tiles
    return Bundle(
        directory, add_int8_check(bundle, train_windows[:_SCALE_WINDOWS], held_out)
    ), tiles


def write_confident_ranges(pair: list[tuple[Bundle, LabeledTiles]]) -> None:
    """Fit the ranges on the ensemble's mean probability, which is more accurate than either."""
    bundles, tiles = zip(*pair, strict=True)
    ensemble = Ensemble([bundle.card for bundle in bundles])
    p_malignant = ensemble.compute_probabilities([values.logits for values in tiles]).malignant
    ranges = fit_confident_ranges(p_malignant, tiles[0].labels == 1, tiles[0].weights, _PREVALENCE)
    for bundle in bundles:
        card = bundle.card.model_copy(
            update={"sure": ranges.model_copy(update={"models": len(pair)})}
        )
        (bundle.directory / CARD_FILE).write_text(serialize_card(card), encoding="utf-8")


def write_provenance(directory: Path, data: Path, train: pd.DataFrame, valid: pd.DataFrame) -> None:
    """Record the public biopsies in the training data, for `validate`."""
    biopsies = pd.read_csv(data / "biopsy-fingerprints.csv")
    splits: dict[str, Split] = {}
    for split, fields in (("train", train), ("valid", valid)):
        used = biopsies[biopsies["patient"].isin(fields["patient"])]
        splits |= dict.fromkeys(used["fingerprint"], split)
    (directory / PROVENANCE_FILE).parent.mkdir(exist_ok=True)
    provenance = TrainingProvenance(trainings=[TrainingRecord.from_slides(splits)])
    (directory / PROVENANCE_FILE).write_text(provenance.model_dump_json(), encoding="utf-8")


def _sample_reference_windows(card: ModelCard, train: pd.DataFrame) -> Pixels:
    """Sample the references; fine-tuning preserves only tumor that they represent.

    They therefore include scattered cells, which resemble inflammation, and extra PatchCamelyon
    tiles, whose tumor comes from many more slides than that of the other sources.
    """
    metastases = train[(train["site"] == "pcam") & train["is_malignant"]]
    windows = [
        _sample_windows(card, train, MAX_REFERENCES - _PCAM_TUMOR_REFERENCES, is_augmented=True),
        _sample_windows(card, metastases, _PCAM_TUMOR_REFERENCES),
    ]
    return np.random.default_rng(0).permutation(np.concatenate(windows))


def _sample_windows(
    card: ModelCard, fields: pd.DataFrame, count: int, is_augmented: bool = False
) -> Pixels:
    sampler, rng, windows = WindowSampler(fields), np.random.default_rng(0), []
    scatter_fraction = NETWORKS[card.name].stages.steadying.scattered_share * is_augmented
    for _ in range(count):
        pixels, _ = sampler.sample_tissue(card.window_px, rng, scatter_fraction)
        pixels = augment_appearance(pixels, rng) if is_augmented and rng.random() < 0.5 else pixels
        windows.append(resize_image(card, Image.fromarray(pixels), (card.input_px,) * 2))
    return np.stack(windows)


def _score_validation_tiles(bundle: Bundle, valid: pd.DataFrame) -> LabeledTiles:
    """Score the validation tiles as `predict` does, weighting the sources as in training."""
    is_pcam = valid["site"] == "pcam"
    pcam = valid[is_pcam].sample(_PCAM_VALIDATION_TILES, random_state=0)
    fields, logits = pd.concat([valid[~is_pcam], pcam]), []
    for scored in ImageScorer([bundle], "cpu", 0.5).score(
        zip(fields["path"], fields["mpp"], strict=True)
    ):
        if isinstance(scored, ModelError):
            raise scored
        logits.append(scored.scores[0].logits)
    tiles = label_tiles(bundle.card, logits, fields["is_malignant"].to_numpy(np.int64))
    by_field = compute_sampling_weights(fields) * len(fields)
    return tiles._replace(
        weights=tiles.weights * by_field.repeat([len(values) for values in logits])
    )


def main(data: Path, stages: Path, target: Path) -> None:
    about = tomllib.loads(Path(__file__).with_name("about.toml").read_text("utf-8"))
    valid = read_fields(data, "valid")
    ablations = [
        (f"steady-without-{i}", stages / f"pair-without-{i}", h)
        for i, h in enumerate(BIOPSY_HALVES)
    ]
    for stage, directory, excluded in [("steady", target, ()), *ablations]:
        train, pair = read_fields(data, "train", excluded), []
        for name, network in NETWORKS.items():
            print(f"Finishing {directory / name}", flush=True)
            record = {
                "stages": {n: s._asdict() for n, s in network.stages._asdict().items()},
                "images": {"train": len(train), "valid": len(valid)},
            }
            card = network.card.model_copy(update=about | {"training": record})
            classifier = network.read_stage(stages / name / f"{stage}.safetensors")
            pair.append(
                finalize_bundle(classifier, card, train, valid, directory / name, bool(excluded))
            )
            write_provenance(directory / name, data, train, valid)
        write_confident_ranges(pair)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
