"""Explained benign/malignant maps of whole-slide H&E images. For research use only."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidemaps.commands import COMMANDS

if TYPE_CHECKING:
    from models.errors import ModelError as ModelError
    from slidemaps.api import Results as Results
    from slidemaps.api import SlideResult as SlideResult
    from slidemaps.api import open_results as open_results
    from slidemaps.commands.dataset import dataset as dataset
    from slidemaps.commands.demo import demo as demo
    from slidemaps.commands.evaluate import evaluate as evaluate
    from slidemaps.commands.export import export as export
    from slidemaps.commands.federate import federate_join as federate_join
    from slidemaps.commands.federate import federate_keys as federate_keys
    from slidemaps.commands.federate import federate_serve as federate_serve
    from slidemaps.commands.federate import federate_simulate as federate_simulate
    from slidemaps.commands.figure import figure as figure
    from slidemaps.commands.info import info as info
    from slidemaps.commands.models import import_model as import_model
    from slidemaps.commands.models import list_models as list_models
    from slidemaps.commands.predict import predict as predict
    from slidemaps.commands.review import review_export as review_export
    from slidemaps.commands.review import review_score as review_score
    from slidemaps.commands.run import run as run
    from slidemaps.commands.status import status as status
    from slidemaps.commands.teach import teach as teach
    from slidemaps.commands.train import train as train
    from slidemaps.commands.validate import validate as validate
    from slidemaps.commands.view import view as view
    from wsi.errors import SlideError as SlideError

# Public names are imported on first access, so that `import slidemaps` is fast.
_MODULE_BY_NAME = {
    "ModelError": "models.errors",
    "SlideError": "wsi.errors",
    **dict.fromkeys(("Results", "SlideResult", "open_results"), "slidemaps.api"),
    **{function: f"slidemaps.commands.{file}" for file, function in COMMANDS.values()},
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'slidemaps' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__


def _require_unshadowed_packages() -> None:
    """Raise ImportError if another module on `sys.path` shadows one of the top-level packages."""
    for package in ("wsi", "tiling", "models", "explain"):
        expected_path = Path(__file__).parent.with_name(package) / "__init__.py"
        spec = importlib.util.find_spec(package)
        if spec and not (spec.origin and Path(spec.origin).resolve() == expected_path.resolve()):
            actual_path = spec.origin or next(iter(spec.submodule_search_locations or []), package)
            raise ImportError(
                f"{actual_path} shadows the {package!r} package that slidemaps needs; rename it, "
                "or start Python with -P"
            )


_require_unshadowed_packages()
