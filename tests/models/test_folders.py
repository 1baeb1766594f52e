import json
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import nnlib as nn
from nnlib.models import load_pretrained
from tests.io.helpers import assert_identical
from tests.models.oracles import write_json

CONFIG = {"model_type": "gpt2", "vocab_size": 9, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 6}
LLAMA = {"model_type": "llama"}
INDEX = "model.safetensors.index.json"


def gpt2_weights():
    """Under the names of the first GPT-2 files: no prefix, and with the causal mask."""
    rng = np.random.default_rng(0)
    matrices = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
    layers = {f"h.0.{k}": shape for k, shape in {**matrices, "ln_1": (4,), "ln_2": (4,)}.items()} | {
        "ln_f": (4,)
    }
    shapes = {"wte.weight": (9, 4), "wpe.weight": (6, 4), "h.0.attn.bias": (1, 1, 6, 6)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    save_file(gpt2_weights(), tmp_path / "model.safetensors")
    return tmp_path


def test_a_loaded_model_has_the_asked_dtype_and_saves_with_nothing_listed(folder):
    model = load_pretrained(str(folder), dtype=jnp.float16)
    assert_identical(model.blocks[0].attn.key.weight, gpt2_weights()["h.0.attn.c_attn.weight"][:, 4:8])
    assert {x.dtype for x in nn.state(model).values()} == {np.dtype("float16")}
    nn.save(folder / "ours.safetensors", model)
    assert_identical(nn.load(folder / "ours.safetensors"), model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read(folder, encoding):
    text = json.dumps(CONFIG | {"n_positions": 6.0, "n_inner": None}, indent=2)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert load_pretrained(folder).positions.max_length == 6


def test_a_second_copy_of_a_tied_head_must_equal_the_first(folder):
    weights = gpt2_weights()
    save_file(weights | {"lm_head.weight": weights["wte.weight"].copy()}, folder / "model.safetensors")
    assert load_pretrained(folder).head is None
    save_file(weights | {"lm_head.weight": -weights["wte.weight"]}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"their weights differ. Set tie_word_embeddings to false"):
        load_pretrained(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG | {"model_type": "bert"}, "the family 'bert' is not one of gpt2, llama"),
        (CONFIG | {"n_embd": None}, "n_embd must be a whole number, but is None"),
        (CONFIG | {"layer_norm_epsilon": None}, "must be a finite number, but is None"),
        (CONFIG | {"layer_norm_epsilon": float("inf")}, "must be a finite number, but is inf"),
        (CONFIG | {"scale_attn_weights": None}, "scale_attn_weights=None is not supported"),
        (LLAMA, "it has no num_hidden_layers"),
        (CONFIG | {"n_head": "2"}, "n_head must be a whole number, but is '2'"),
        (CONFIG | {"n_head": 3}, "num_heads=3 does not divide"),
        (CONFIG | {"activation_function": "relu"}, "activation_function='relu' is not supported"),
        (CONFIG | {"scale_attn_by_inverse_layer_idx": True}, "layer_idx=True is not supported"),
        (CONFIG | {"quantization_config": {}}, "quantized weights are not supported"),
        (CONFIG | {"n_layer": 10**9}, "declares 1000000000 blocks"),
        (CONFIG | {"vocab_size": 10**11}, "declares 400,000,000,276 weights"),
        (CONFIG | {"n_positions": 7}, r"do not fit its config.json.\n.*\n.*wpe.weight is float16\[6,4\]"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "rope_type='llama3' is not supported"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "type='linear' is not supported"),
        (LLAMA | {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn' is not supported"),
        (
            {"architecture": "resnet18", "model_args": {"output_stride": 8}},
            "output_stride'] are not supported",
        ),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool='max' is not supported"),
        ([], "config.json': it is not a JSON object"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(folder, config, message):
    write_json(folder / "config.json", config)
    with pytest.raises(ValueError, match=message):
        load_pretrained(folder)


@pytest.fixture
def split(folder):
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(gpt2_weights())}
    for part in set(places.values()):
        save_file({name: x for name, x in gpt2_weights().items() if places[name] == part}, folder / part)
    write_json(folder / INDEX, {"weight_map": places})
    return folder


@pytest.mark.parametrize(
    "name",
    ["../w.safetensors", "/w.safetensors", "..\\w.safetensors", "C:w.safetensors", "config.json", "..", 3],
)
def test_an_index_may_name_only_files_beside_it(split, name):
    write_json(split / INDEX, {"weight_map": {"wte.weight": name}})
    with pytest.raises(ValueError, match="may name only safetensors files beside it"):
        load_pretrained(split)


def test_faults_of_a_split_model_name_the_file(split):
    (split / "part-1.safetensors").write_bytes((split / "part-0.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"Both .*part-0.* and .*part-1.* hold"):
        load_pretrained(split)
    (split / "part-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"part-1.safetensors' is a Git LFS pointer"):
        load_pretrained(split)
    (split / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no part-1.safetensors"):
        load_pretrained(split)
    write_json(split / INDEX, {})
    with pytest.raises(ValueError, match="has no weight_map"):
        load_pretrained(split)
    (split / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="Pickled weights are never read"):
        load_pretrained(split)


def test_from_the_hub_only_the_needed_files_are_fetched(split, monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append(name)
        assert revision == "v1"
        if repository != "someone/tiny" or not (split / name).exists():
            raise LookupError("no such file")
        return split / name

    errors = types.SimpleNamespace(EntryNotFoundError=LookupError)
    monkeypatch.setitem(
        sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download, errors=errors)
    )
    assert_identical(load_pretrained("someone/tiny", revision="v1"), load_pretrained(split))
    assert asked == ["config.json", "model.safetensors", INDEX, "part-0.safetensors", "part-1.safetensors"]
    with pytest.raises(FileNotFoundError, match=r"Cannot get config.json of 'someone/else': no such file"):
        load_pretrained("someone/else", revision="v1")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="needs the package huggingface_hub"):
        load_pretrained("someone/tiny")


def test_bad_arguments_are_named(folder):
    for name in folder / "absent", "./absent", str(folder / "model.safetensors"):
        with pytest.raises(FileNotFoundError, match="is not a folder"):
            load_pretrained(name)
    with pytest.raises(ValueError, match="has no revisions"):
        load_pretrained(folder, revision="main")
    with pytest.raises(TypeError, match="floating dtype"):
        load_pretrained(folder, dtype=jnp.int8)
