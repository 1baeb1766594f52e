"""The site builds, has the whole reference and needs no network. The peers' examples on it run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nnlib as nn

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return folder


def test_the_reference_has_every_public_name_with_its_docstring(site):
    from nnlib import models, onnx

    page = (site / "reference.html").read_text("utf-8")
    entries = dict(re.findall(r'<h3 id="([\w.]+)">(.*?)(?=<h[23] |</article>)', page, re.DOTALL))
    packages = {"nn": nn, "nnlib.models": models, "nnlib.onnx": onnx}
    assert entries.keys() == {f"{prefix}.{name}" for prefix, p in packages.items() for name in p.__all__}
    assert [name for name, html in entries.items() if "<p>" not in html or "<blockquote>" in html] == []
    assert "with_opt_state(state)" in entries["nn.Optimizer"]


def test_no_page_loads_anything_from_the_network(site):
    loads = re.compile(r'<(?:script|img|iframe|link)\b[^>]*\b(?:src|href)="(?:https?:)?//')
    pages = list(site.rglob("*.html"))
    assert len(pages) > 20 and [page.name for page in pages if loads.search(page.read_text("utf-8"))] == []


@pytest.mark.filterwarnings("ignore")  # the peers' own
@pytest.mark.parametrize(("page", "peer"), [("flax", "flax"), ("equinox", "equinox"), ("pytorch", "torch")])
def test_the_peers_side_of_a_page_runs(page, peer, tmp_path, monkeypatch):
    pytest.importorskip(peer)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / f"docs/from-{page}.md").read_text("utf-8"), re.M | re.S)
    assert len(blocks) == 3
    exec("\n".join(blocks), {"__name__": __name__})
