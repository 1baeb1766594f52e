"""Residual networks for images."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnlib.core import KeyLike, Keys, Module
from nnlib.layers.checks import check_size
from nnlib.layers.conv import Conv
from nnlib.layers.linear import Linear
from nnlib.layers.norm import BatchNorm
from nnlib.layers.pool import MaxPool
from nnlib.layers.sequential import Sequential

_HE = jax.nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def _conv_norm(inputs: int, outputs: int, size: int, stride: int, keys: Keys, types: Any) -> Sequential:
    # "same" would pad a strided convolution on one side, and published weights expect both.
    options = dict[str, Any](types, stride=stride, padding=size // 2, use_bias=False, weight_init=_HE)
    return Sequential(Conv(inputs, outputs, (size, size), key=keys, **options), BatchNorm(outputs, **types))


class ResidualBlock(Module):
    """`relu(branch(x) + shortcut(x))`, where the branch is `convs` with a ReLU between each two."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, bottleneck: bool, keys: Keys, types: Any
    ) -> None:
        if bottleneck:
            plan = [
                (inputs, outputs // 4, 1, 1),
                (outputs // 4, outputs // 4, 3, stride),
                (outputs // 4, outputs, 1, 1),
            ]
        else:
            plan = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        self.convs = [_conv_norm(*sizes, keys, types) for sizes in plan]
        is_identity = inputs == outputs and stride == 1
        self.shortcut = None if is_identity else _conv_norm(inputs, outputs, 1, stride, keys, types)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.convs[0](x)
        for conv in self.convs[1:]:
            y = conv(jax.nn.relu(y))
        return jax.nn.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(Module):
    """A ResNet, from images `(..., height, width, in_features)` to logits `(..., num_classes)`.

    `depths` counts the blocks of each stage: the defaults give ResNet-18, and `(3, 4, 6, 3)` with `bottleneck`
    gives ResNet-50. Each stage after the first halves the resolution, in its 3x3 convolution, and doubles the
    width. `hidden` stops before the output head. Convolutions start from He's normal distribution.

    >>> model = nn.models.ResNet(10, depths=(1,), width=4, key=0)
    >>> jax.eval_shape(nn.eval_mode(model), jnp.zeros((2, 32, 32, 3))).shape
    (2, 10)
    """

    def __init__(
        self,
        num_classes: int = 1000,
        *,
        key: KeyLike,
        depths: Sequence[int] = (2, 2, 2, 2),
        bottleneck: bool = False,
        width: int = 64,
        in_features: int = 3,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        keys, types = Keys(key), dict[str, Any](dtype=dtype, param_dtype=param_dtype)
        self.stem = _conv_norm(in_features, width, 7, 2, keys, types)
        self.pool = MaxPool((3, 3), stride=2, padding=1)
        self.stages = []
        inputs = width
        for stage, depth in enumerate(depths):
            outputs, blocks = width * 2**stage * (4 if bottleneck else 1), []
            for i in range(check_size(self, "each of depths", depth)):
                blocks.append(
                    ResidualBlock(inputs, outputs, 2 if stage and not i else 1, bottleneck, keys, types)
                )
                inputs = outputs
            self.stages.append(Sequential(*blocks))
        self.head = Linear(inputs, num_classes, key=keys, **types)

    def hidden(self, images: jax.Array) -> jax.Array:
        """The last stage's features, averaged over the image."""
        x = self.pool(jax.nn.relu(self.stem(images)))
        for stage in self.stages:
            x = stage(x)
        return x.mean((-3, -2))

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.hidden(images))
