"""Rendering of the HTML templates. User-supplied text is escaped."""

import base64
import functools
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidemaps.output_directory import write_text_atomically
from slidemaps.results import messages

if TYPE_CHECKING:
    import jinja2

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


@functools.cache
def _get_environment() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write a self-contained page, inlining the CSS and JavaScript named after `template`."""
    template_path = _TEMPLATE_DIRECTORY / template
    styles = [_TEMPLATE_DIRECTORY / "page.css", template_path.with_suffix(".css")]
    script = (
        template_path.with_suffix(".js").read_text("utf-8")
        if template_path.with_suffix(".js").exists()
        else ""
    )
    context = {
        "messages": messages,
        "styles": "".join(file.read_text("utf-8") for file in styles),
        "script": script,
        "script_sha256": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    with write_text_atomically(path) as file:
        file.writelines(_get_environment().get_template(template).generate(**context, **values))
