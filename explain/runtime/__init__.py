"""Inference backends (ONNX Runtime, OpenVINO, torch) and the cache of their graphs."""
