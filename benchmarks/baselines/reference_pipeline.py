"""Baseline scripts for tile heatmaps. Usage: SLIDE TILES.csv BUNDLE OUT.npy

They read their tiles from TILES.csv, and do no tissue detection, stitching or export.
"""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openslide
import safetensors.torch
import timm
import torch
from torch import Tensor
from torchvision.transforms import functional


class TileDataset(torch.utils.data.Dataset):
    def __init__(self, slide: str, table: str, card: dict) -> None:
        self._card, self._tile_px = card, card["tile_px"]
        with Path(table).open() as file:
            self._rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
        self._path, self._slide = slide, None
        self._side_px = max(int(row["width"]) for row in self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Tensor:
        self._slide = self._slide or openslide.OpenSlide(self._path)
        level = self._slide.get_best_level_for_downsample(1.03 * self._side_px / self._tile_px)
        side = round(self._side_px / self._slide.level_downsamples[level])
        origin = (int(self._rows[index]["x"]), int(self._rows[index]["y"]))
        tile = self._slide.read_region(origin, level, (side, side)).convert("RGB")
        pixels = functional.to_tensor(tile.resize((self._tile_px, self._tile_px)))
        return functional.normalize(pixels, self._card["mean"], self._card["std"])


def iter_grad_cam_maps(
    tiles: TileDataset, model: torch.nn.Module, device: str
) -> Iterator[np.ndarray]:
    from pytorch_grad_cam import GradCAM

    explainer = GradCAM(model.to(device).eval(), [model.layer4[-1]])
    worker_count = 0 if device == "cpu" else 8
    for batch in torch.utils.data.DataLoader(tiles, batch_size=32, num_workers=worker_count):
        yield from explainer(batch.to(device), None)[:, ::32, ::32]


def iter_rollout_maps(
    tiles: TileDataset, model: torch.nn.Module, device: str
) -> Iterator[np.ndarray]:
    model.to(device).eval()
    attentions: list[Tensor] = []
    for block in model.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, output: attentions.append(output))
    for batch in torch.utils.data.DataLoader(tiles, num_workers=0 if device == "cpu" else 8):
        attentions.clear()
        with torch.no_grad():
            model(batch.to(device))
        product = identity = torch.eye(attentions[0].shape[-1], device=device)
        for attention in attentions:
            product = (attention[0].mean(0) + identity) / 2 @ product
        yield product[0, 1:].cpu().numpy()


if __name__ == "__main__":
    slide, table, bundle, out = sys.argv[1:]
    card = json.loads(Path(bundle, "card.json").read_text())
    model = timm.create_model(
        card["architecture"], num_classes=card["logit_count"], **card["architecture_options"]
    )
    model.load_state_dict(safetensors.torch.load_file(Path(bundle, "weights.safetensors")))
    explain = {"gradcam": iter_grad_cam_maps, "rollout": iter_rollout_maps}[
        card["heatmap"]["method"]
    ]
    maps = explain(
        TileDataset(slide, table, card), model, "cuda" if torch.cuda.is_available() else "cpu"
    )
    np.save(out, np.stack(list(maps)))
