"""pyproject.toml declares what the source imports, at versions that work."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PROJECT_PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def get_runtime_requirements():
    extras = PYPROJECT["project"]["optional-dependencies"]
    lines = [line for extra, lines in extras.items() if extra != "dev" for line in lines]
    requirements = map(Requirement, PYPROJECT["project"]["dependencies"] + lines)
    return {
        canonicalize_name(requirement.name): requirement.specifier for requirement in requirements
    }


def find_imported_modules():
    modules = set()
    for path in (path for package in PROJECT_PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - {
        *sys.stdlib_module_names,
        *PROJECT_PACKAGES,
    }


def test_every_imported_package_is_declared():
    providers, declared = packages_distributions(), get_runtime_requirements()
    modules = find_imported_modules()
    undeclared = {
        module
        for module in modules
        if not declared.keys() & map(canonicalize_name, providers.get(module, [module]))
    }
    assert "numpy" in modules and not undeclared


@pytest.mark.parametrize(
    ("name", "version"),
    [("onnxscript", "0.5.7"), ("opencv-python-headless", "4.10.0.82"), ("pydicom", "3.0.1")],
)
def test_requirements_exclude_broken_releases(name, version):
    assert version not in get_runtime_requirements()[name]
