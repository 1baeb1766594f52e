import re
import runpy
import sys

import pytest

from nnlib.demo import digits


def test_the_demo_ends_with_a_held_out_accuracy_of_97_percent(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo"])
    runpy.run_module("nnlib.demo", run_name="__main__")
    out, err = capsys.readouterr()
    assert float(re.fullmatch(r"Held-out accuracy: ([\d.]+)%", out.splitlines()[-1])[1]) >= 97
    assert "Alpaydin" in out and "Training: 100%" in err


def test_no_held_out_image_is_trained_on():
    training, held_out = ({image.tobytes() for image in x} for x, _ in digits.load())
    assert (len(training), len(held_out)) == (1438, 359) and not training & held_out


def test_a_missing_extra_gives_a_short_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SystemExit, match="pip install scikit-learn"):
        digits.main([])


@pytest.mark.parametrize("flags", [["--epochs", "0"], ["--seed", "-1"]])
def test_options_out_of_range_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        digits.main(flags)
    assert "--epochs must be at least 1" in capsys.readouterr().err
