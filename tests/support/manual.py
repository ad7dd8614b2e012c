"""Parse the code blocks of the README and the manual."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_CODE_BLOCK = re.compile(r'^ *```(\w*)(?: title="(.+?)")?\n(.*?)^ *```$', re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    file_name: str
    code: str


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in _CODE_BLOCK.findall(page.read_text("utf-8"))]


def split_commands(script):
    """Return each command of a shell script, without comments or line continuations."""
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def read_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
