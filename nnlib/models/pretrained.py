"""Loading published models."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnlib.core import eval_mode, state
from nnlib.io import from_torch
from nnlib.io.tensors import PathLike
from nnlib.models.families import recipe_for
from nnlib.models.folder import Folder


def load_pretrained(
    name_or_folder: PathLike, *, dtype: DTypeLike = jnp.float32, revision: str | None = None
) -> Any:
    """A `GPT2`, `Llama` or `ResNet` in eval mode, from a folder or by its name on the Hugging Face hub.

    It reads `config.json` and `model.safetensors`, or the files that `model.safetensors.index.json` lists, as
    transformers (GPT-2 and Llama) and timm (ResNet) write them. The model stores and computes in `dtype`.
    The hub needs the package `huggingface_hub`, and `revision` picks a branch or a commit there.

    >>> model = nn.models.load_pretrained("openai-community/gpt2")  # doctest: +SKIP
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"load_pretrained needs a floating dtype, but got {dtype!r}.")
    folder = Folder(name_or_folder, revision)
    config = folder.config()
    try:
        recipe = recipe_for(config)
    except ValueError as error:
        raise ValueError(f"Cannot use config.json of {folder.name!r}: {error}.") from None
    with folder.weights() as weights:
        try:
            # Building takes time for each block, and filling takes memory, so the files must back both.
            if recipe.blocks > len(weights):
                raise ValueError(f"it declares {recipe.blocks} blocks, and there are {len(weights)} tensors")
            model = jax.eval_shape(lambda: recipe.build(key=0, dtype=dtype, param_dtype=dtype))
            if (declared := sum(x.size for x in state(model).values())) > 2 * weights.elements:
                raise ValueError(f"it declares {declared:,} weights, and there are {weights.elements:,}")
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"Cannot use config.json of {folder.name!r}: {str(error).rstrip('.')}."
            ) from None
        weights.convert = lambda key, x: x.T if key.endswith(recipe.transposed) else x
        if getattr(model, "head", ...) is None and "lm_head.weight" in weights:
            _drop_tied_head(weights, folder)
        try:
            return eval_mode(from_torch(model, weights, rename=recipe.rename))
        except ValueError as error:
            paths = str(error).partition("\n")[2] or error
            raise ValueError(f"The weights of {folder.name!r} do not fit its config.json.\n{paths}") from None


def _drop_tied_head(weights: Any, folder: Folder) -> None:
    """Some files hold a tied head's weight twice."""
    table = next((key for key in weights if key.endswith(("wte.weight", "embed_tokens.weight"))), None)
    if table is not None:
        if not np.array_equal(weights[table], weights["lm_head.weight"]):
            raise ValueError(
                f"config.json of {folder.name!r} ties the head to the embedding, but their weights differ. "
                "Set tie_word_embeddings to false."
            )
        weights.drop("lm_head.weight")
