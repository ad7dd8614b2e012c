"""Trace a ResNet18's model.safetensors to model.pt, for WSInfer. Usage: MODEL_DIRECTORY"""

import sys
from pathlib import Path

import torch
import torchvision
from safetensors import safe_open

model_directory = Path(sys.argv[1])
network = torchvision.models.resnet18(num_classes=2).eval()
with safe_open(model_directory / "model.safetensors", "pt") as weights:
    network.load_state_dict({name: weights.get_tensor(name) for name in weights.offset_keys()})
    stride = int(weights.metadata()["layer4_stride"])
network.layer4[0].conv1.stride = network.layer4[0].downsample[0].stride = (stride, stride)
torch.jit.trace(network, torch.zeros(1, 3, 224, 224)).save(model_directory / "model.pt")
