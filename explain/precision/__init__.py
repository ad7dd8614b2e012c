"""Reduced-precision inference that reproduces the labels of float32."""
