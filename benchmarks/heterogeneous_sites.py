"""Single-site, federated and pooled training on histology from three heterogeneous sites."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

from benchmarks.harness import ensure_bundle, get_directories, print_table, run_slidemaps
from models.bundle.preprocessing import read_image
from models.metrics import Predictions, iter_bootstrap_weights

EPOCHS = 10  # for every model; the default of `train`
PCAM_IMAGES = {
    "train": 3000,
    "valid": 500,
}  # capped, so that it does not dominate the other sources
OPTIONS = ["--arch", "resnet18", "--tile-px", 96, "--tile-mpp", 1]
_BACKGROUND_LEVEL = 220


def partition_by_source(labels: pd.DataFrame) -> pd.DataFrame:
    """Create sites that differ in organ, lab and label type."""
    table = labels.sample(frac=1, random_state=0)
    limit = table["split"].map(PCAM_IMAGES).where(table["site"] == "pcam").fillna(len(table))
    table = table[table.groupby(["site", "split"]).cumcount() < limit]
    # The atlas has three cancer slides: one each to train, validate and test on.
    cancers = sorted(table.query("site == 'atlas' and label == 'malignant'")["patient"].unique())
    for patient, split in zip(cancers, ("train", "valid", "test"), strict=True):
        table.loc[table["patient"] == patient, "split"] = split
    return table.sort_index()


def partition_by_stain(labels: pd.DataFrame) -> pd.DataFrame:
    """Create sites with the same task by clustering PatchCamelyon on stain color."""
    table = labels.query("site == 'pcam'")
    densities = np.array([_compute_stain_density(Path(path)) for path in table["path"]])
    clusters = KMeans(3, n_init=10, random_state=0).fit(densities[table["split"] == "train"])
    by_darkness = clusters.cluster_centers_.sum(1).argsort().argsort()
    names = np.array(["pale", "medium", "dark"])[by_darkness]
    return table.assign(site=names[clusters.predict(densities)])


def _compute_stain_density(path: Path) -> np.ndarray:
    """Return the mean RGB optical density of a tile's tissue."""
    pixels = np.array(read_image(path), float).reshape(-1, 3)
    is_tissue = pixels.min(1) < _BACKGROUND_LEVEL
    return -np.log((pixels[is_tissue] if is_tissue.any() else pixels).clip(1) / 255).mean(0)


def train_variants(table: pd.DataFrame, work: Path) -> dict[str, Path]:
    bundles = {}
    for name, rows in [("pooled", table), *table.groupby("site")]:
        rows.to_csv(data := work / f"{name}.csv", index=False)
        title = name if name == "pooled" else f"{name} alone"
        bundles[title] = ensure_bundle(work / name, "train", data, "--epochs", EPOCHS, *OPTIONS)
    federate = ["federate", "simulate", work / "pooled.csv", "--partition", "site"]
    for recipe in ("default", "unlike-sites"):
        options = ["--recipe", recipe, "--rounds", EPOCHS, *OPTIONS]
        bundles[f"federated, `{recipe}`"] = ensure_bundle(work / recipe, *federate, *options)
    return bundles


def predict_p_malignant(bundle: Path, test: pd.DataFrame) -> np.ndarray:
    if not (scores := bundle / "test/scores.csv").exists():
        data = bundle.with_name("pooled.csv")
        run_slidemaps("evaluate", bundle, data, "-o", scores.parent, "--explain-tiles", 0)
    return pd.read_csv(scores, index_col="path")["p_malignant"][test["path"]].to_numpy()


def print_report(table: pd.DataFrame, bundles: dict[str, Path]) -> None:
    test = table.query("split == 'test'")
    ground_truth = (test["label"] == "malignant").to_numpy(np.int64)
    # Patient-level bootstrap, with the same replicates for every model.
    replicates = list(iter_bootstrap_weights(list(test["patient"].fillna(test["path"]))))
    sites = {site: (test["site"] == site).to_numpy() for site in sorted(set(test["site"]))}
    aucs, bootstrap_aucs = {}, {}
    for title, bundle in bundles.items():
        scores = predict_p_malignant(bundle, test)
        roc_auc = Predictions(ground_truth, np.column_stack([1 - scores, scores])).compute_roc_auc
        aucs[title] = [roc_auc(weights) for weights in (*sites.values(), np.ones(len(test)))]
        bootstrap_aucs[title] = np.array([roc_auc(weights) for weights in replicates])
    best_single_site = max((f"{site} alone" for site in sites), key=lambda title: aucs[title][-1])

    def format_difference(title: str, baseline: str) -> str:
        low, high = np.percentile(bootstrap_aucs[title] - bootstrap_aucs[baseline], [2.5, 97.5])
        return f"{low:+.3f} to {high:+.3f}" if title.startswith("federated") else ""

    baselines = ["pooled", best_single_site]
    print_table(
        ["test ROC AUC", *sites, "all images", *(f"minus {baseline}" for baseline in baselines)],
        [
            [
                title,
                *(f"{auc:.3f}" for auc in site_aucs),
                *(format_difference(title, baseline) for baseline in baselines),
            ]
            for title, site_aucs in aucs.items()
        ],
    )


if __name__ == "__main__":
    work = get_directories()[1]
    labels = pd.read_csv(work / "data/labels.csv", dtype={"patient": str})
    labels["path"] = [str(work / "data" / path) for path in labels["path"]]
    for name, partition in {
        "by_stain": partition_by_stain,
        "by_source": partition_by_source,
    }.items():
        (directory := work / "unlike-sites" / name).mkdir(parents=True, exist_ok=True)
        table = partition(labels)
        print(table.groupby(["site", "split", "label"]).size().unstack(), flush=True)
        print_report(table, train_variants(table, directory))
