"""The CLI prints nothing from a library when its interpreter exits."""

import subprocess
import sys

# timm imports triton through torchvision, where torch has a CUDA build.
PROGRAM = "import sys, onnx, timm, slidemaps.cli; sys.exit(slidemaps.cli.main())"


def test_exit_with_nanobind_extensions_prints_no_leak_report():
    arguments = [sys.executable, "-c", PROGRAM, "--version"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
