"""How each family of published models maps to ours: its configuration and the names of its weights."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from nnlib.core import Module
from nnlib.io.torch_import import Rename
from nnlib.models.language import GPT2, Llama
from nnlib.models.resnet import ResNet

_KINDS = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    dict: "an object",
}


class Recipe(NamedTuple):
    build: Callable[..., Module]  # takes key= and the types
    blocks: int
    rename: Rename
    transposed: tuple[str, ...] = ()  # the endings of the keys whose weights are (in, out) already


class Config:
    """A config.json. A setting that changes the mathematics is followed or refused, never passed over."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, name: str, kind: Any, default: Any = ...) -> Any:
        value = self.values.get(name, default)
        if value is ...:
            raise ValueError(f"it has no {name}")
        if value is None and (default is None or kind is dict):  # elsewhere, null is not the default
            return default
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        if kind in (int, float) and is_number and abs(value) < 2**53 and kind(value) == value:
            return kind(value)
        if kind in (int, float) or type(value) is not kind:
            raise ValueError(f"{name} must be {_KINDS[kind]}, but is {value!r:.60}")
        return value

    def require(self, **supported: Any) -> None:
        for name, values in supported.items():
            if name in self.values and self.values[name] not in values:
                raise ValueError(f"{name}={self.values[name]!r:.100} is not supported, only {values[0]!r}")


def _gpt2(config: Config) -> Recipe:
    config.require(
        activation_function=["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
        scale_attn_weights=[True],
        scale_attn_by_inverse_layer_idx=[False],
        add_cross_attention=[False],
    )
    depth, tied = config.get("n_layer", int), config.get("tie_word_embeddings", bool, True)
    build = partial(
        GPT2,
        config.get("vocab_size", int),
        features=config.get("n_embd", int),
        depth=depth,
        num_heads=config.get("n_head", int),
        hidden=config.get("n_inner", int, None),
        max_length=config.get("n_positions", int),
        dropout=config.get("resid_pdrop", float, 0.1),
        eps=config.get("layer_norm_epsilon", float, 1e-5),
        tied=tied,
    )
    names = {
        "transformer": "",
        "wte": "embed",
        "wpe": "positions",
        "h": "blocks",
        "ln_1": "attn_norm",
        "ln_2": "mlp_norm",
        "ln_f": "norm",
        "attn.c_attn.weight": "attn.in_proj_weight",
        "attn.c_attn.bias": "attn.in_proj_bias",
        "attn.c_proj": "attn.out",
        "attn.bias": None,  # the causal mask
        "attn.masked_bias": None,
        "mlp.c_fc": "mlp.up",
        "mlp.c_proj": "mlp.down",
        "lm_head": "head",
    }
    return Recipe(build, depth, names, ("c_attn.weight", "c_proj.weight", "c_fc.weight"))


def _llama(config: Config) -> Recipe:
    config.require(hidden_act=["silu", "swish"], attention_bias=[False], mlp_bias=[False])
    rope = Config(
        {**config.values, **config.get("rope_parameters", dict, {}), **config.get("rope_scaling", dict, {})}
    )
    rope.require(rope_type=["default"], type=["default"], partial_rotary_factor=[1], rope_interleaved=[False])
    depth = config.get("num_hidden_layers", int)
    build = partial(
        Llama,
        config.get("vocab_size", int),
        features=config.get("hidden_size", int),
        depth=depth,
        num_heads=config.get("num_attention_heads", int),
        hidden=config.get("intermediate_size", int),
        num_kv_heads=config.get("num_key_value_heads", int, None),
        head_dim=config.get("head_dim", int, None),
        rope_base=rope.get("rope_theta", float, 10_000.0),
        eps=config.get("rms_norm_eps", float, 1e-6),
        tied=config.get("tie_word_embeddings", bool, False),
    )
    names = {
        "model": "",
        "embed_tokens": "embed",
        "layers": "blocks",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "mlp_norm",
        "self_attn": "attn",
        "q_proj": "query",
        "k_proj": "key",
        "v_proj": "value",
        "o_proj": "out",
        "rotary_emb": None,  # frequencies that older files store
        "gate_proj": "gate",
        "up_proj": "up",
        "down_proj": "down",
        "lm_head": "head",
    }
    return Recipe(build, depth, names)


_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}


def resnet_key(key: str) -> str:
    """Our name for a key of timm's or torchvision's ResNet."""

    def conv(found: re.Match[str]) -> str:
        place = f"convs.{int(found[2]) - 1}" if found.start() else "stem"
        return f"{place}.{int(found[1] == 'bn')}"

    key = re.sub(r"^layer(\d)\b", lambda found: f"stages.{int(found[1]) - 1}", key)
    return re.sub(r"\b(conv|bn)(\d)\b", conv, key).replace("downsample", "shortcut").replace("fc.", "head.")


def _resnet(config: Config) -> Recipe:
    depths, bottleneck = _RESNETS[config.values["architecture"]]
    options = Config({**config.values, **config.get("model_args", dict, {})})
    options.require(global_pool=["avg"])
    if unknown := config.get("model_args", dict, {}).keys() - {"num_classes", "in_chans", "global_pool"}:
        raise ValueError(f"the model_args {sorted(unknown)!r:.200} are not supported")
    build = partial(
        ResNet,
        options.get("num_classes", int),
        depths=depths,
        bottleneck=bottleneck,
        in_features=options.get("in_chans", int, 3),
    )
    return Recipe(build, sum(depths), resnet_key)


def recipe_for(values: Mapping[str, Any]) -> Recipe:
    config = Config(values)
    if values.get("quantization_config") is not None:
        raise ValueError("quantized weights are not supported")
    families = {"gpt2": _gpt2, "llama": _llama, **dict.fromkeys(_RESNETS, _resnet)}
    family = config.get("architecture", str, None) or config.get("model_type", str)
    if family not in families or (family in _RESNETS) != ("architecture" in values):
        raise ValueError(
            f"the family {family!r:.60} is not one of gpt2, llama and timm's {', '.join(_RESNETS)}"
        )
    return families[family](config)
