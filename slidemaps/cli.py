"""Command-line entry point: exposes the functions of `slidemaps.commands` through cyclopts."""

import atexit
import gc
import importlib
import logging
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from models.errors import ModelError
from slidemaps.commands import COMMANDS, GROUPS
from slidemaps.console import log_to_terminal
from slidemaps.errors import UsageError, describe_error
from wsi.errors import SlideError

if TYPE_CHECKING:
    from cyclopts import App

log = logging.getLogger(__name__)

_EXIT_FAILURE, _EXIT_USAGE, _EXIT_INTERRUPTED = 1, 2, 130
_VERBOSE_FLAG = "--verbose"
_GC_THRESHOLD = 50_000
_NANOBIND_PACKAGES = {"onnx", "triton"}  # torch imports both on demand
_FLAGS_WITHOUT_LOCAL_WORKERS = ("--scheduler", "--cluster", "--help", "-h")


def build_app() -> "App":
    from cyclopts import App, Parameter

    app = App(
        "slidemaps",
        help="Explained benign/malignant maps of whole-slide H&E images. Research use only.",
        help_epilogue=f"{_VERBOSE_FLAG} shows the traceback of an error.",
        help_format="plaintext",
        version=_get_version,
        default_parameter=Parameter(negative=(), show_default=_format_default),
    )
    for name, description in GROUPS.items():
        # `App.generate_docs` does not pass the root's default_parameter on to nested commands.
        app.command(App(name, help=description, default_parameter=app.default_parameter))
    for command_name, (module_name, function_name) in COMMANDS.items():
        group, _, name = command_name.rpartition(" ")
        command = getattr(
            importlib.import_module(f"slidemaps.commands.{module_name}"), function_name
        )
        (app[group] if group else app).command(command, name=name)
    return app


def _get_version() -> str:
    from importlib.metadata import version

    return f"slidemaps {version('slidemaps')}"


def _format_default(value: object) -> str | None:
    return str(value) if value and not isinstance(value, bool | tuple) else None


def main(arguments: Sequence[str] | None = None) -> int:
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    # Handle a job scheduler's SIGTERM like Ctrl-C: stop promptly and keep completed work.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments is None:  # started from a shell, so process-wide settings may change
        # Garbage collection takes a sixth of the import time and most of the exit time.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(_skip_final_collection)
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            signal.signal(signal.SIGHUP, _handle_hangup)  # under nohup, it stays ignored
    log_to_terminal(_VERBOSE_FLAG in tokens)
    try:
        return _run_command([token for token in tokens if token != _VERBOSE_FLAG])
    except KeyboardInterrupt:
        log.warning("Stopped. `run`, `train` and `federate` resume when they are run again.")
        return _EXIT_INTERRUPTED
    except (SlideError, ModelError, OSError) as error:
        if _VERBOSE_FLAG in tokens:
            raise
        log.error("%s", describe_error(error))
        return _EXIT_USAGE if isinstance(error, UsageError) else _EXIT_FAILURE


def _handle_hangup(*_: object) -> None:
    """Stop as on SIGTERM when the terminal closes, so that batch jobs are cancelled."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell and the kernel may each send one
    signal.raise_signal(signal.SIGTERM)


def _skip_final_collection() -> None:
    """Skip the collection at exit, unless nanobind would report uncollected objects as leaks."""
    if not sys.modules.keys() & _NANOBIND_PACKAGES:
        gc.freeze()


def _run_command(tokens: list[str]) -> int:
    if tokens[:1] in (["run"], ["demo"]) and not any(
        token.startswith(_FLAGS_WITHOUT_LOCAL_WORKERS) for token in tokens
    ):
        from slidemaps.cluster.preload import preload_workers

        preload_workers()
    # Imported late, so that the workers start first and skip it when they import this module.
    from cyclopts import CycloptsError

    try:
        function, bound, _ = build_app().parse_args(tokens, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        log.error("%s", error)
        return _EXIT_USAGE
    result = function(*bound.args, **bound.kwargs)
    if print_result := getattr(function, "print_result", None):
        return 0 if print_result(result, bound.arguments) else _EXIT_FAILURE
    # cyclopts printed the help or the version. It also prints the help if no command is given.
    return 0 if {"-h", "--help", "--version"} & set(tokens) else _EXIT_USAGE
