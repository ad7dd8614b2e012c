"""Files exactly as previous commits wrote them. All of their data is synthetic."""

import zipfile
from pathlib import Path


def extract_archive(name, directory):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / name) as archive:
        archive.extractall(directory)
    return directory


def extract_format_1(directory):
    """Results and bundles of commit 8bbade0.

    `slides` holds the synthetic slide and one without a pixel size, `models` the tiny pair of
    `bundles.py`, `out` their run, and `predicted` the scores of `fields`. `expected` holds that
    release's export at a threshold of 0.3, and the key of its review of three tiles.
    """
    return extract_archive("format-1.zip", directory)


def extract_format_2(directory):
    """Results, bundles, a review and federation keys of commit 2552527.

    `out` is the run of `slides/manifest.csv` by `models/cnn` and `models/vit`. One slide is
    unreadable, and benign.svs has a correction from the viewer, from which `models/taught` was
    fine-tuned. `models/trained` and `models/encoder-head` were trained on `images`, with the
    patient name key in `data-home` and the encoder in the Hugging Face cache `hub`.
    `predicted` holds those three models' scores of `fields`. `review` was scored from the scripted
    `answers.json`, and `keys` are for a coordinator on loopback and two sites. `expected` holds an
    export of tumor.svs at a threshold of 0.9, and the scores of each trained model's test split.
    """
    return extract_archive("format-2.zip", directory)
