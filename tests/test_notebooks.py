"""Each notebook runs in a real kernel, and its results are what its text says."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CHECKS = {
    "1-tour": "assert accuracy > 0.9 and not nn.diff(model, loaded, values=True)",
    "2-cnn": "assert history['eval/accuracy'][-1] > 0.96",
    "3-gpt": "assert history['eval/loss'][-1] < baseline - 1",
    "4-lora-onnx": "assert accuracy > 0.85",
    "5-activations": "assert healed > 0.95",
    "6-sharding": "assert max(gaps.values()) < 1e-4",
}


def test_every_notebook_is_checked_listed_and_stored_without_outputs():
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    assert [path.stem for path in paths] == list(CHECKS)
    for path in paths:
        assert f"(../notebooks/{path.name})" in (ROOT / "docs/notebooks.md").read_text("utf-8")
        assert not any(cell.get("outputs") for cell in json.loads(path.read_text("utf-8"))["cells"])


@pytest.mark.notebook
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.hub] * ("lora" in name)) for name in CHECKS]
)
def test_a_notebook_runs(name, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    if "lora" in name:
        pytest.importorskip("huggingface_hub")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[name]))
    # XLA runs as it does for a user, without the tests' flags.
    env = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path), "XLA_FLAGS": ""}
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env=env)
