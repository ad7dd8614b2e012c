"""Score tile images with WSInfer. Usage: MODEL_DIRECTORY IMAGES SCORES.npy"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from wsinfer.modellib.models import LocalModelTorchScript, get_pretrained_torch_module
from wsinfer.modellib.transforms import make_compose_from_transform_config
from wsinfer_zoo.client import ModelConfiguration

directory, images, target = map(Path, sys.argv[1:])
config = ModelConfiguration.from_dict(json.loads((directory / "config.json").read_text()))
model = get_pretrained_torch_module(
    LocalModelTorchScript(config, str(directory / "model.pt"))
).eval()
transform = make_compose_from_transform_config(config.transform)
batch = torch.stack([transform(Image.open(path)) for path in sorted(images.iterdir())])
with torch.no_grad():
    np.save(target, model(batch).softmax(1).numpy())
