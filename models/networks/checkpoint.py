"""Load a safetensors or PyTorch checkpoint without importing or calling anything that it names.

Training code saves arguments, configs and metrics beside the weights. `torch.load` always runs with
`weights_only=True`, and every global that it does not allow is replaced with an inert placeholder.
"""

import logging
import pickle
import sys
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch

from models.errors import ModelError, format_list

log = logging.getLogger(__name__)

# Metadata needs no other part of the standard library. A placeholder would disarm `os.system` or
# `eval` too, but a file that names one is rejected, so that its owner learns of it.
_STANDARD_DATA_MODULES = {
    "argparse", "collections", "copyreg", "datetime", "decimal", "enum", "fractions", "functools",
    "pathlib", "types", "typing", "uuid",
}  # fmt: skip
_DATA_BUILTINS = {
    "bool", "bytes", "dict", "float", "frozenset", "getattr", "int", "list", "object", "range",
    "slice", "str", "tuple", "type",
}  # fmt: skip


class _Placeholder:
    """Replaces one pickled global, and discards its arguments and state.

    torch's unpickler adds items only to built-in containers. So once the pickle has added an item
    to an instance, the class constructs that container instead.
    """

    container_type: ClassVar[type | None] = None

    def __new__(cls, *_arguments: object) -> Any:
        return cls.container_type() if cls.container_type else super().__new__(cls)

    def __setstate__(self, _state: object) -> None:
        """Discard the state."""

    def __setitem__(self, _key: object, _value: object) -> None:
        type(self).container_type = OrderedDict

    def append(self, _item: object) -> None:
        type(self).container_type = list


class _PlaceholderUnpickler(pickle.Unpickler):
    """Resolves every global to a placeholder, which records how the pickle uses that global."""

    placeholders: dict[str, type]

    def find_class(self, module: str, name: str) -> type:
        return self.placeholders[f"{module}.{name}"]

    def persistent_load(self, _storage_id: object) -> None:
        """Skip the tensors' storage."""


def load_checkpoint(path: Path) -> object:
    """Return the file's tensors and built-in containers, or raise `ModelError`."""
    skipped_globals: list[str] = []
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        is_zip = zipfile.is_zipfile(path)
        if is_zip:
            skipped_globals = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        _require_data_globals(path, skipped_globals)
        with torch.serialization.safe_globals(_create_placeholders(path, skipped_globals)):
            content = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except (ModelError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle can raise any built-in error
        cause = (
            f"cannot be read without running {format_list(skipped_globals)}"
            if skipped_globals
            else "is damaged, is TorchScript, or is in the format of PyTorch 1.5 or earlier"
        )
        raise ModelError(f"{path} {cause}; save the model's state_dict() alone") from error
    if skipped_globals:
        log.info("Skipped the pickled objects in %s: %s.", path.name, format_list(skipped_globals))
    if isinstance(content, _Placeholder):
        raise ModelError(
            f"{path} holds more than tensors: it is a pickled object, which needs "
            f"{format_list(skipped_globals)}; save the model's state_dict() alone"
        )
    return content


def _require_data_globals(path: Path, global_names: list[str]) -> None:
    for global_name in global_names:
        package, _, name = global_name.partition(".")
        is_data = (
            name in _DATA_BUILTINS if package == "builtins" else package in _STANDARD_DATA_MODULES
        )
        if package in sys.stdlib_module_names and not is_data:
            raise ModelError(
                f"{path} holds more than tensors and metadata: unpickling it would run "
                f"{global_name}; save the model's state_dict() alone"
            )


def _create_placeholders(path: Path, global_names: list[str]) -> list[Any]:
    """Return a (placeholder, global name) pair for each of `global_names`."""
    if not global_names:
        return []
    placeholders: dict[str, type] = defaultdict(lambda: type("Placeholder", (_Placeholder,), {}))
    with zipfile.ZipFile(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(member) as file:
            unpickler = _PlaceholderUnpickler(file)
            unpickler.placeholders = placeholders
            unpickler.load()
    return [(placeholders[name], name) for name in global_names]
