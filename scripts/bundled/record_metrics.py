"""Write the bundled ensemble's metrics into its cards.

Usage: python -m scripts.bundled.record_metrics METRICS
"""

import json
import sys
from pathlib import Path

from models.bundle.loader import CARD_FILE, find_bundles, serialize_card

# As reports name them.
_TEST_SETS = {
    "BACH": "breast images from a lab that it never saw",
    "PatchCamelyon": "tiles of lymph node",
}

if __name__ == "__main__":
    text = Path(sys.argv[1]).read_text("utf-8")
    pair_metrics = json.loads(text, parse_float=lambda number: round(float(number), 3))
    metrics = {"the pair": pair_metrics, "test sets": _TEST_SETS}
    for bundle in find_bundles(None):
        card = bundle.card.model_copy(update={"metrics": metrics})
        (bundle.directory / CARD_FILE).write_text(serialize_card(card), encoding="utf-8")
