"""The Python blocks of the README and of each page run, top to bottom."""

import pathlib
import re
import sys
import types

import jax
import pytest

import nnlib as nn

ROOT = pathlib.Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    text, script = page.read_text("utf-8"), types.ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", script)
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks give the page's lines
        with jax.numpy_rank_promotion("allow"):  # as readers will run them
            exec(compile(padding + block[1], page, "exec"), vars(script))


def test_each_public_name_is_taught_somewhere():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md") if page.stem != "reference")
    assert [name for name in nn.__all__ if not re.search(rf"(nn\.|`){name}\b", manual)] == []
