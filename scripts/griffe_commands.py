"""A Griffe extension that gives the API reference the commands' runtime docstrings.

The `command` decorator adds their `Args` sections, which static analysis does not see.
"""

from typing import Any

import griffe


class CommandDocstrings(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        if func.docstring and any(d.callable_path.endswith(".command") for d in func.decorators):
            func.docstring.value = griffe.dynamic_import(func.path).__doc__
