import itertools

from benchmarks import harness
from benchmarks.harness import Table


def test_sides_take_turns_and_give_one_sample_a_round():
    calls = []
    row = harness.time_sides({name: lambda name=name: calls.append(name) for name in "abc"}, seconds=0)
    assert {name: len(samples) for name, samples in row.items()} == {"a": 5, "b": 5, "c": 5}
    turns = "".join(name for name, _ in itertools.groupby(calls))
    assert turns == "abc" + "abc" + "acb" + "cab" + "cba" + "bca"


def test_ratios_compare_medians_with_the_best_peer_present():
    table = Table("Steps", against={"peers": ["a", "b"], "nobody": ["c"]})
    table.rows["both"] = {"nnlib": [1.0, 1.0, 9.0], "a": [8.0], "b": [20.0]}
    table.rows["one"] = {"nnlib": [2e-3], "b": [1e-3]}
    table.rows["none"] = {"nnlib": [1.0]}
    assert table.ratios("peers") == {"both": 8.0, "one": 0.5}
    text = table.markdown()
    assert "2.00 ms" in text and "nobody" not in text
    assert text.splitlines()[-1].replace(" ", "") == "|geometricmean||||2.00x|"

    table.higher_is_better = True
    assert table.ratios("peers") == {"both": 0.05, "one": 2.0}


def test_saved_results_load_again(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    table = Table("Memory", unit="bytes", rows={"cnn": {"nnlib": [3 * 2**20]}})
    harness.report("memory", [table])
    assert not list(tmp_path.iterdir())
    harness.report("memory", [table], save=True)
    origin, tables = harness.load("memory")
    assert tables == [table] and "jax " in origin
    assert "3.00 MiB" in table.markdown()


def test_a_missing_peer_is_reported_as_absent(capsys):
    assert harness.optional("benchmarks.no_such_peer") is None
    assert "absent: benchmarks.no_such_peer" in capsys.readouterr().err
