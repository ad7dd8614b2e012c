"""Execute the manual's examples through the CLI and the Python API."""

import contextlib
import functools
import logging
import re
import shlex
import signal
import subprocess
import urllib.request
from itertools import pairwise
from pathlib import Path
from unittest import mock

import slidemaps
from slidemaps.cli import build_app, main
from slidemaps.viewer.server import Viewer
from tests.support.manual import read_code_blocks, split_commands
from tests.support.outputs import build_command, build_model_options
from tests.support.slurm import find_free_port

# Commands that the tests cannot execute, as regular expressions, with the reason for each.
NOT_EXECUTED = {
    r"make ": "CI itself runs the test and lint targets, and the others need data or a GPU",
    r"(\S+=\S+ )*(pip|uv|python\S* -m (pip|venv)) ": "it installs packages from the network",
    r"(source|\.) \S+/activate": "it only changes the PATH of the shell",
    r"sbatch |slidemaps run .* --cluster ": "it submits jobs to a SLURM cluster",
}
# The manual's values would train for minutes. test_resnet has heatmap cells of 32 px.
REPLACED_VALUES = {"--arch": "test_resnet", "--context-px": "32", "--rounds": "1"}
DATA_LANGUAGES = {"", "csv", "json", "mermaid", "text", "toml"}


def is_executed(words):
    return not any(re.match(pattern, " ".join(words)) for pattern in NOT_EXECUTED)


def parse_command(words):
    """Raise if `words` is not a valid `slidemaps` command line."""
    function, _, _ = build_app().parse_args(words[1:], exit_on_error=False)
    assert function.__name__ in slidemaps.__all__, words


@contextlib.contextmanager
def restore_process_state():
    """Undo the CLI's changes to the loggers and the SIGTERM handler."""
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        for logger in map(logging.getLogger, ("slidemaps", "models", "explain", "wsi", "tiling")):
            stack.callback(logger.setLevel, logger.level)
            stack.enter_context(mock.patch.object(logger, "handlers", list(logger.handlers)))
            stack.enter_context(mock.patch.object(logger, "propagate", logger.propagate))
        yield


def fetch_viewer_page(viewer):
    """Replace `Viewer.wait`: request the slide list instead of blocking until Ctrl-C."""
    with urllib.request.urlopen(f"{viewer.url}api/slides", timeout=60) as response:
        assert b".svs" in response.read()


class ExampleRunner:
    """Runs examples in the working directory.

    Attributes:
        default_models: Models for `run`, `teach` and `predict` if an example names none.
            If empty, the bundled pair is used.
        user_actions: Maps a command prefix to a function that does what the prose asks of the
            reader after that command, such as annotating a slide.
    """

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.default_models = []
        self.user_actions = {}
        self.background_processes = []

    def run_page(self, page):
        namespace = {}
        with contextlib.ExitStack() as stack:
            stack.callback(self.kill_background_processes)
            stack.enter_context(mock.patch.object(Viewer, "wait", fetch_viewer_page))
            for block in read_code_blocks(page):
                if block.file_name:
                    Path(block.file_name).write_text(block.code, "utf-8")
                elif block.language == "python":
                    self.run_python(compile(block.code, page.name, "exec"), namespace)
                elif block.language == "sh":
                    self.run_script(block.code)
                else:
                    assert block.language in DATA_LANGUAGES, block
        assert not self.user_actions, "no command triggered these actions"

    def run_python(self, code, namespace):
        models = {"model": self.default_models} if self.default_models else {}
        run = functools.partial(slidemaps.run, scheduler=self.scheduler, **models)
        finetune = functools.partial(slidemaps.teach, **models)
        with mock.patch.dict(vars(slidemaps), run=run, teach=finetune):
            exec(code, namespace)

    def run_script(self, script):
        for words in split_commands(script):
            if is_executed(words):
                self.run_command(words)
            elif "--wrap" in words:
                parse_command(shlex.split(words[words.index("--wrap") + 1]))
            elif words[0] == "slidemaps":
                parse_command(words)
        for process in self.background_processes:
            assert process.wait(timeout=300) == 0, process.args

    def run_command(self, words):
        line, is_background = shlex.join(words), words[-1] == "&"
        assert Path(words[0]).name == "slidemaps", f"list {line!r} in NOT_EXECUTED, with a reason"
        arguments = self.adapt_arguments(words[1:-1] if is_background else words[1:])
        if is_background:
            self.background_processes.append(subprocess.Popen(build_command(*arguments)))
            return
        with restore_process_state():
            assert main(arguments) == 0, line
        for prefix in [prefix for prefix in self.user_actions if line.startswith(prefix)]:
            self.user_actions.pop(prefix)()

    def adapt_arguments(self, arguments):
        """Substitute tiny models, short training runs, the shared cluster and loopback."""
        values = REPLACED_VALUES | {"--address": f"127.0.0.1:{find_free_port()}"}
        name = arguments[0]
        adapted = [name, *(values.get(previous, word) for previous, word in pairwise(arguments))]
        if name == "run":
            adapted += ["--scheduler", self.scheduler]
        if name in ("run", "teach", "predict") and "--model" not in arguments:
            adapted += build_model_options(self.default_models)
        if name == "train" and "--encoder" not in arguments:
            adapted += ["--epochs", "1", "--from-scratch"]
            adapted += [] if "--arch" in arguments else ["--arch", values["--arch"]]
        if name == "federate" and "--arch" in arguments:
            adapted += ["--from-scratch"]
        if name == "evaluate":
            adapted += ["--explain-tiles", "1"]
        return adapted

    def kill_background_processes(self):
        for process in self.background_processes:
            process.kill()
            process.wait()
