"""One module per command. Each function is both the Python API and a CLI subcommand.

These modules import their dependencies inside the functions, so that `--help` is fast.
"""

# Maps each subcommand to its module and function.
COMMANDS = {
    "run": ("run", "run"),
    "demo": ("demo", "demo"),
    "info": ("info", "info"),
    "status": ("status", "status"),
    "view": ("view", "view"),
    "export": ("export", "export"),
    "figure": ("figure", "figure"),
    "teach": ("teach", "teach"),
    "validate": ("validate", "validate"),
    "predict": ("predict", "predict"),
    "dataset": ("dataset", "dataset"),
    "train": ("train", "train"),
    "evaluate": ("evaluate", "evaluate"),
    "models list": ("models", "list_models"),
    "models import": ("models", "import_model"),
    "review export": ("review", "review_export"),
    "review score": ("review", "review_score"),
    "federate simulate": ("federate", "federate_simulate"),
    "federate keys": ("federate", "federate_keys"),
    "federate serve": ("federate", "federate_serve"),
    "federate join": ("federate", "federate_join"),
}
GROUPS = {
    "models": "List or import models.",
    "review": "Have experts rate heatmaps.",
    "federate": "Train across hospitals.",
}
