"""Fine-tuning benchmarks: false positives, speed, a learning curve, and slide-level labels.

Usage: python -m benchmarks.teaching DATA WORK [PART ...] [--model M ...] [--unseen BIOPSY ...]

Scores are cached in WORK for each set of models. BACH is used for measurement only: the heads
that are fitted to it are never saved.
"""

import argparse
import dataclasses
import functools
import hashlib
import pickle
import resource
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from sklearn.metrics import roc_auc_score

import slidemaps
from benchmarks.harness import extract_dataset, get_directories, print_table, time_process
from explain.ensemble import DEFAULT_THRESHOLD, Ensemble
from models.bundle.loader import CARD_FILE, find_bundles
from models.bundle.probabilities import Floats
from models.bundle.reference_embeddings import load_reference_embeddings
from models.errors import ModelError
from models.finetuning.finetuner import finetune_heads
from models.finetuning.head import Head, read_head
from models.finetuning.samples import LabeledSample
from slidemaps.corrections.training_set import StoredSlide, predict_with_heads
from slidemaps.images.scoring import ImageScorer, pool_tile_scores
from slidemaps.results import layout
from slidemaps.results.tile_store import TileStore
from slidemaps.synthetic_slide import draw_slide, write_svs
from tests.support.outputs import build_command
from tests.support.slides import make_feature, write_geojson
from tiling.grid import TileGrid, TileStatus
from tiling.selection import Coverage
from wsi.annotations import read_annotations
from wsi.geometry import SizePx

ANNOTATION_COUNT, PCAM_TILES, SPLITS = 10, 300, 5
LARGE_SHAPE, COHORT_SLIDES = (150, 200), 200
SYNTHETIC_SIZE_PX, TUMOR_FREE_FROM_PX = (2400, 1600), 1400
Embeddings = list[Floats]  # by model
EmbeddedImage = tuple[TileGrid, Embeddings]


class FinetuneBenchmark:
    def __init__(self, models: Sequence[str], workers: int | None) -> None:
        self.data, work = get_directories()
        self.bundles, self._workers = find_bundles(models), workers
        self.models = [bundle.directory for bundle in self.bundles]
        key = hashlib.sha256(" ".join(b.identity for b in self.bundles).encode()).hexdigest()
        self.work = work / f"teaching-{key[:8]}"
        self.work.mkdir(exist_ok=True)
        if not all(bundle.card.familiarity for bundle in self.bundles):
            raise SystemExit("--model must name models with reference embeddings.")
        self.references = [load_reference_embeddings(b).astype(np.float32) for b in self.bundles]
        self.heads = list(map(read_head, self.bundles, self.references))

    def fit_heads(self, samples: Sequence[LabeledSample]) -> list[Head]:
        return [result.head for result in finetune_heads(self.heads, self.references, samples)]

    def run(self, slides: object, name: str, **options: object) -> slidemaps.Results:
        out = self.work / name
        return slidemaps.run(slides, out, model=self.models, workers=self._workers, **options)

    def load_slide(self, slide: Path, name: str, **options: object) -> StoredSlide:
        return StoredSlide(self.run(slide, name, **options)[0], self.bundles)

    def embed_images(self, name: str, paths: Sequence[Path], mpp: float) -> list[EmbeddedImage]:
        if not (cache_path := self.work / f"{name}.pickle").exists():
            scorer, embedded = ImageScorer(self.bundles, "auto", DEFAULT_THRESHOLD), []
            for scored in scorer.score((path, mpp) for path in paths):
                if isinstance(scored, ModelError):
                    raise scored
                embedded.append((scored.image.source.grid, [s.embeddings for s in scored.scores]))
            cache_path.write_bytes(pickle.dumps(embedded))
        return pickle.loads(cache_path.read_bytes())

    def load_bach(self, class_name: str) -> tuple[pd.DataFrame, list[EmbeddedImage]]:
        if not (directory := get_directories()[1] / "bach").exists():
            extract_dataset("bach-measure-only")
        table = pd.read_csv(directory / "labels.csv")
        table = table[table["class"] == class_name]
        return table, self.embed_images(
            f"bach-{class_name}", [directory / p for p in table.path], 1.0
        )

    def load_pcam_tumor(self) -> list[EmbeddedImage]:
        if not (directory := get_directories()[1] / "pcam/test/malignant").exists():
            extract_dataset("pcam-eval")
        paths = np.random.default_rng(0).permutation(sorted(directory.iterdir()))[-PCAM_TILES:]
        return self.embed_images("pcam", list(paths), 0.972)


def predict_malignant(heads: Sequence[Head], embeddings: Embeddings) -> np.ndarray:
    return predict_with_heads(heads, embeddings).malignant >= DEFAULT_THRESHOLD


def score_images(heads: Sequence[Head], images: Sequence[EmbeddedImage]) -> np.ndarray:
    """Compute image-level scores in the same way as `predict`."""
    cards = [head.card for head in heads]
    ensemble, scores = Ensemble(cards), []
    for grid, embeddings in images:
        logits = [
            head.compute_logits(model_embeddings)
            for head, model_embeddings in zip(heads, embeddings, strict=True)
        ]
        is_ood = np.zeros(len(logits[0]), bool)
        pooled_probabilities, _ = pool_tile_scores(
            ensemble, cards, grid, logits, ensemble.compute_probabilities(logits), is_ood
        )
        scores.append(float(pooled_probabilities.malignant))
    return np.array(scores)


def get_tile_centers(slide: StoredSlide) -> np.ndarray:
    return slide.boxes[:, :2] + slide.boxes[:, 2:] / 2


def benchmark_false_positives(bench: FinetuneBenchmark, biopsies: Sequence[str]) -> None:
    """Annotate ten tiles of one half: random false positives, or the top-scoring one in turn."""
    boxes = bench.data / "slides/breast-10x.geojson"
    breast = bench.load_slide(boxes.with_suffix(".svs"), "breast", roi=boxes)
    areas = read_annotations(boxes).areas
    tumor = shapely.union_all([area.geometry for area in areas if area.class_name == "Tumor"])
    lobular = breast.read_embeddings(
        np.flatnonzero(shapely.contains_xy(tumor, *get_tile_centers(breast).T))
    )
    image_sets = bench.load_bach("invasive")[1], bench.load_pcam_tumor()

    def compute_positive_rates(heads: Sequence[Head], other_half: Embeddings) -> list[float]:
        return [
            *(predict_malignant(heads, tiles).mean() for tiles in (other_half, lobular)),
            *((score_images(heads, images) >= DEFAULT_THRESHOLD).mean() for images in image_sets),
        ]

    rows = []
    for name in biopsies:
        slide = bench.load_slide(bench.data / f"biopsies/{name}.svs", "biopsies")
        centers = get_tile_centers(slide)
        coordinates = centers[:, centers.std(axis=0).argmax()]
        is_first = coordinates < np.median(coordinates)
        first, second = (
            slide.read_embeddings(np.flatnonzero(half)) for half in (is_first, ~is_first)
        )
        before = compute_positive_rates(bench.heads, second)
        for strategy, heads in _fit_by_strategy(bench, first).items():
            changes = zip(before, compute_positive_rates(heads, second), strict=True)
            rows.append([name, strategy, *(f"{a:.1%} → {b:.1%}" for a, b in changes)])
    header = ["false alarms on the other half", "lobular tumour", "BACH invasive", "PCam tumour"]
    print_table(["biopsy", "marks", *header], rows)


def _fit_by_strategy(bench: FinetuneBenchmark, half: Embeddings) -> dict[str, list[Head]]:
    def fit_on_tiles(tiles: Sequence[int]) -> list[Head]:
        return bench.fit_heads(
            [LabeledSample([embeddings[[tile]] for embeddings in half], "benign") for tile in tiles]
        )

    if not len(false_positives := np.flatnonzero(predict_malignant(bench.heads, half))):
        return {"no false alarm to mark": bench.heads}
    heads, worst = bench.heads, []
    for _ in range(ANNOTATION_COUNT):
        p_malignant = predict_with_heads(heads, half).malignant
        p_malignant[worst] = 0
        worst.append(int(p_malignant.argmax()))
        heads = fit_on_tiles(worst)
    at_random = np.random.default_rng(0).permutation(false_positives)[:ANNOTATION_COUNT]
    return {"at random": fit_on_tiles(at_random), "the worst left": heads}


def benchmark_speed(bench: FinetuneBenchmark) -> None:
    """Time `teach` on synthetic stores of 30,000 tiles. The cohort's labeled slides share one."""
    large, cohort = _write_large_result(bench), bench.work / "cohort"
    summary = slidemaps.open_results(large)[0].finished_summary
    shutil.rmtree(cohort, ignore_errors=True)
    for number in range(COHORT_SLIDES):
        (directory := cohort / f"{number}.svs").mkdir(parents=True)
        (directory / layout.TILE_STORE).symlink_to(large / layout.TILE_STORE)
        label = ("benign", "malignant")[number % 2]
        fields = {"slide": directory.name, "patient": f"P{number}", "manifest": {"label": label}}
        summary.model_copy(update=fields).write(directory / layout.SUMMARY)
    models, rows = [word for model in bench.models for word in ("--model", model)], []
    for title, source in (("one slide, ten marks", large), (f"{COHORT_SLIDES} slides", cohort)):
        out, cpu_before = bench.work / "timed", _get_children_cpu_seconds()
        cost = time_process(build_command("teach", source, "-o", out, *models), out)
        cpu_seconds, megabytes = (
            _get_children_cpu_seconds() - cpu_before,
            max(cost.total_bytes) / 1e6,
        )
        rows.append([title, f"{cost.seconds:.1f}", f"{cpu_seconds:.1f}", f"{megabytes:.0f}"])
    print_table(["teach", "seconds", "CPU seconds", "peak MB"], rows)


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _write_large_result(bench: FinetuneBenchmark) -> Path:
    """Expand a small slide's result to a larger grid, filled with noisy reference embeddings."""
    if (directory := bench.work / "large/large.svs").joinpath(layout.CORRECTIONS).exists():
        return directory
    path = write_svs(bench.work / "small.svs", draw_slide(600, 400).pixels, mpp=1.0)
    small = bench.load_slide(path, "small")
    tile, record = small.grid.tile, small.store.record
    size = SizePx(LARGE_SHAPE[1] * tile.width, LARGE_SHAPE[0] * tile.height)
    source = dataclasses.replace(record.source, grid=dataclasses.replace(small.grid, slide=size))
    record = record.model_copy(update={"source": source, "tissue_step_px": tile})
    status, preview = np.full(LARGE_SHAPE, TileStatus.OK, np.uint8), np.zeros((8, 8, 3), np.uint8)
    sizes = [references.shape[1] for references in bench.references]
    store = TileStore.create(
        directory / layout.TILE_STORE, record, status, status > 0, preview, sizes
    )
    store.get_array("status")[:], store.get_array("novelty")[:] = status, 0.5
    rng = np.random.default_rng(0)
    for model, head, references in zip(record.models, bench.heads, bench.references, strict=True):
        embeddings = references[rng.integers(len(references), size=LARGE_SHAPE)]
        embeddings += (
            0.3 * references.std(axis=0) * rng.standard_normal(embeddings.shape, np.float32)
        )
        store.get_array(f"models/{model.name}/embeddings")[:] = embeddings
        store.get_array(f"models/{model.name}/logits")[:] = head.compute_logits(embeddings)
    for block in store.count_planned_tiles():
        store.commit_block(block)
    small.summary.write(directory / layout.SUMMARY)
    corners = 1000 * np.arange(1, ANNOTATION_COUNT + 1)
    samples = (
        make_feature(shapely.box(corner, corner, corner + 300, corner + 300), "Benign")
        for corner in corners.tolist()
    )
    write_geojson(directory / layout.CORRECTIONS, *samples)
    return directory


def benchmark_learning_curve(bench: FinetuneBenchmark) -> None:
    """Fine-tune on complete color groups that total 100 images, and test on the other groups."""
    tables, scored = zip(
        *map(bench.load_bach, ("normal", "benign", "insitu", "invasive")), strict=True
    )
    table, images = pd.concat(tables, ignore_index=True), [i for values in scored for i in values]
    is_malignant, counts = table.label.eq("malignant").to_numpy(), (0, 10, 20, 40, 100)
    aucs = np.empty((SPLITS, len(counts)))
    for split in range(SPLITS):
        rng = np.random.default_rng(split)
        sizes = table.group.value_counts()[rng.permutation(sorted(set(table.group)))]
        is_training = table.group.isin(sizes.index[sizes.cumsum() - sizes < counts[-1]]).to_numpy()
        test, pool = np.flatnonzero(~is_training), rng.permutation(np.flatnonzero(is_training))
        # Interleave the labels, so that every count includes both.
        pool = pool[np.argsort(table.iloc[pool].groupby("label").cumcount(), kind="stable")]
        for column, count in enumerate(counts):
            samples = [
                LabeledSample(images[i][1], table.label[i], "image", group=table.group[i])
                for i in pool[:count]
            ]
            scores = score_images(
                bench.fit_heads(samples) if samples else bench.heads, [images[i] for i in test]
            )
            aucs[split, column] = roc_auc_score(is_malignant[test], scores)
    print_table(
        ["BACH images taught", f"ROC AUC on other groups, mean of {SPLITS} splits", "range"],
        [
            [count, f"{values.mean():.3f}", f"{values.min():.3f}–{values.max():.3f}"]
            for count, values in zip(counts, aucs.T, strict=True)
        ],
    )


def benchmark_synthetic_labels(bench: FinetuneBenchmark) -> None:
    """Fine-tune on three slides of each label, and evaluate on a seventh."""
    generated = [draw_slide(*SYNTHETIC_SIZE_PX, seed) for seed in range(7)]
    labels, paths = ["benign", "malignant"] * 3 + [None], []
    for seed, (slide, label) in enumerate(zip(generated, labels, strict=True)):
        pixels = slide.pixels[:, TUMOR_FREE_FROM_PX:] if label == "benign" else slide.pixels
        paths.append(bench.work / f"synthetic/{seed}.svs")
        if not paths[-1].exists():
            write_svs(paths[-1], np.ascontiguousarray(pixels), mpp=1.0)
    results = bench.run(pd.DataFrame({"slide": paths, "label": labels}), "synthetic-maps")
    finetuned = slidemaps.teach(
        results, bench.work / "synthetic-model", model=bench.models, overwrite=True
    )
    *training_slides, unseen = (StoredSlide(results[path.name], bench.bundles) for path in paths)
    bags = [
        LabeledSample(
            slide.read_embeddings(np.arange(len(slide))), label, "slide", group=slide.name
        )
        for slide, label in zip(training_slides, labels, strict=False)
    ]
    blank = [dataclasses.replace(h, weights=0 * h.weights, bias=0 * h.bias) for h in bench.heads]
    from_blank = finetune_heads(blank, [references[:0] for references in bench.references], bags)
    embeddings = unseen.read_embeddings(np.arange(len(unseen)))
    # Models see a tile's context, so the ground truth is ambiguous at the tumor's edge.
    tumor_fraction, rows = Coverage(unseen.boxes, [generated[-1].tumour]).fraction, []
    for title, heads in (
        ("the base", bench.heads),
        ("taught", list(map(read_head, finetuned.bundles, embeddings))),
        ("taught from blank heads, without anchors", [result.head for result in from_blank]),
    ):
        is_predicted = predict_malignant(heads, embeddings)
        rates = (
            is_predicted[tiles].mean() for tiles in (tumor_fraction >= 0.5, tumor_fraction == 0)
        )
        rows.append([title, *(f"{rate:.1%}" for rate in rates)])
    print_table(["on an unseen synthetic slide", "tumour tiles found", "false alarms"], rows)


def benchmark_biopsy_labels(bench: FinetuneBenchmark) -> None:
    """Report the patient-level cross-validation that `teach` computes."""
    results = bench.run(bench.data / "biopsies/manifest.csv", "biopsies")
    finetuned = slidemaps.teach(
        results, bench.work / "biopsy-model", model=bench.models, overwrite=True
    )
    rows = [
        [s.place, s.label, f"{s.before:.3f}", f"{s.held_out:.3f}"] for s in finetuned.mark_scores
    ]
    roc_auc = ["ROC AUC", "", *finetuned.figures["roc_auc"].values()]
    print_table(["biopsy", "label", "score before", "with its patient left out"], [*rows, roc_auc])


def _expand_bundle_directory(model: str) -> list[str]:
    """Expand a directory of bundles to their paths; return any other `model` unchanged."""
    return sorted(str(card.parent) for card in Path(model).glob(f"*/{CARD_FILE}")) or [model]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs=2)
    parser.add_argument("parts", nargs="*", help="alarms, speed, curve, synthetic or biopsies")
    parser.add_argument("--model", nargs="+", default=["default"])
    parser.add_argument("--unseen", nargs="+", default=[], help="benign biopsies, such as crohn")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    parts = {
        "alarms": functools.partial(benchmark_false_positives, biopsies=arguments.unseen),
        "speed": benchmark_speed,
        "curve": benchmark_learning_curve,
        "synthetic": benchmark_synthetic_labels,
        "biopsies": benchmark_biopsy_labels,
    }
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown part {min(unknown)}")
    if not arguments.unseen and "alarms" in (arguments.parts or parts):
        parser.error("alarms needs --unseen: benign biopsies that the models were not trained on")
    bench = FinetuneBenchmark(
        [path for model in arguments.model for path in _expand_bundle_directory(model)],
        arguments.workers,
    )
    for part in arguments.parts or parts:
        parts[part](bench)
