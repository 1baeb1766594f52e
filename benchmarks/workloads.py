"""The models that the benchmarks train, each at a small and a large size."""

import inspect
from collections.abc import Callable

import numpy as np

from benchmarks import spec
from benchmarks.spec import Layer, Workload

CLASSES = 10


def mlp(batch: int, inputs: int, width: int) -> Workload:
    """Two hidden layers with ReLU and dropout"""
    model = [
        *[spec.Linear(inputs, width), spec.ReLU(), spec.Dropout(0.1)],
        *[spec.Linear(width, width), spec.ReLU(), spec.Dropout(0.1)],
        spec.Linear(width, CLASSES),
    ]
    return Workload(model, *_examples(batch, inputs))


def narrow(batch: int, width: int, blocks: int) -> Workload:
    """Residual blocks of LayerNorm, Linear, GELU and Linear"""
    linear = spec.Linear(width, width)
    block = spec.Residual([spec.LayerNorm(width), linear, spec.GELU(), linear])
    return Workload([*[block] * blocks, spec.Linear(width, CLASSES)], *_examples(batch, width))


def wide(batch: int, width: int, layers: int) -> Workload:
    """Square layers with ReLU"""
    model = [*[spec.Linear(width, width), spec.ReLU()] * layers, spec.Linear(width, CLASSES)]
    # Three products a layer (output, input gradient, weight gradient), but no gradient for the data.
    flops = 2 * batch * width * ((3 * layers - 1) * width + 3 * CLASSES)
    return Workload(model, *_examples(batch, width), flops)


def cnn(batch: int, image: int, channels: int, width: int, stages: int) -> Workload:
    """Stages of 3x3 convolution, BatchNorm, ReLU and max pooling, each twice as wide as the last"""
    model: list[Layer] = []
    features = channels
    for stage in range(stages):
        model += [*_conv(features, width << stage, 3), spec.ReLU(), spec.MaxPool(2, 2)]
        features = width << stage
    return Workload([*model, *_head(features)], *_examples(batch, image, image, channels))


def depthwise(batch: int, image: int, width: int, blocks: int) -> Workload:
    """MobileNet blocks; every second one halves the image and doubles the width"""
    model = [*_conv(3, width, 3, stride=2), spec.ReLU()]
    for block in range(blocks):
        stride = 1 + block % 2
        model += [*_conv(width, width, 3, stride, groups=width), spec.ReLU()]
        model += [*_conv(width, width * stride, 1), spec.ReLU()]
        width *= stride
    return Workload([*model, *_head(width)], *_examples(batch, image, image, 3))


def transformer(
    batch: int, length: int, width: int, heads: int, layers: int, vocabulary: int, stacked: bool = False
) -> Workload:
    """A causal, pre-norm language model with dropout on its residual branches"""
    block = spec.TransformerBlock(width, heads, dropout=0.1)
    model = [
        spec.Embedding(vocabulary, width),
        spec.Positions(length, width),
        *([spec.Stacked(block, layers)] if stacked else [block] * layers),
        spec.LayerNorm(width),
        spec.Linear(width, vocabulary),
    ]
    # Of attention's two products, only the causal half is counted.
    flops = 6 * batch * length * width * (layers * (12 * width + length) + vocabulary)
    return Workload(model, *_text(batch, length, vocabulary), flops)


def lstm(batch: int, length: int, width: int, vocabulary: int) -> Workload:
    """A character model with one LSTM layer"""
    model = [spec.Embedding(vocabulary, width), spec.LSTM(width, width), spec.Linear(width, vocabulary)]
    return Workload(model, *_text(batch, length, vocabulary))


def resnet(batch: int, image: int, width: int) -> Workload:
    """ResNet-18"""
    model = [*_conv(3, width, 7, stride=2), spec.ReLU(), spec.MaxPool(3, 2, padding=1)]
    for stride in [1, 1, 2, 1, 2, 1, 2, 1]:
        outputs = width * stride
        body = [*_conv(width, outputs, 3, stride), spec.ReLU(), *_conv(outputs, outputs, 3)]
        model += [spec.Residual(body, _conv(width, outputs, 1, stride) if stride > 1 else None), spec.ReLU()]
        width = outputs
    return Workload([*model, *_head(width)], *_examples(batch, image, image, 3))


def stack(batch: int, image: int, width: int, blocks: int) -> Workload:
    """Residual blocks of 3x3 convolution, BatchNorm and ReLU: in a `Stack` for nnlib, unrolled elsewhere"""
    block = spec.Residual([*_conv(width, width, 3), spec.ReLU()])
    model = [*_conv(3, width, 3), spec.ReLU(), spec.MaxPool(2, 2), spec.Stacked(block, blocks), *_head(width)]
    return Workload(model, *_examples(batch, image, image, 3))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[Layer]:
    return [spec.Conv(inputs, outputs, size, stride, groups), spec.BatchNorm(outputs)]


def _head(features: int) -> list[Layer]:
    return [spec.GlobalMean(), spec.Linear(features, CLASSES)]


def _examples(batch: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise around one level per class and feature, so that a few steps learn something."""
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=batch, dtype=np.int32)
    levels = rng.normal(size=(CLASSES, *[1] * (len(shape) - 1), shape[-1]))
    return (levels[y] + rng.normal(size=(batch, *shape))).astype(np.float32), y


def _text(batch: int, length: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Random tokens, each of which decides its label."""
    x = np.random.default_rng(0).integers(vocabulary, size=(batch, length), dtype=np.int32)
    return x, (x + 1) % vocabulary


# name: the function, then its arguments in order at the small and at the large size.
WORKLOADS: dict[str, tuple[Callable[..., Workload], tuple[int, ...], tuple[int, ...]]] = {
    "mlp": (mlp, (32, 64, 128), (256, 784, 256)),
    "narrow": (narrow, (32, 32, 3), (32, 32, 24)),
    "wide": (wide, (128, 1024, 3), (512, 2048, 2)),
    "cnn": (cnn, (32, 28, 1, 16, 2), (64, 32, 3, 32, 3)),
    "depthwise": (depthwise, (16, 32, 32, 2), (16, 64, 32, 4)),
    "transformer": (transformer, (8, 64, 128, 4, 2, 1024), (4, 256, 256, 4, 4, 4096)),
    "lstm": (lstm, (16, 32, 128, 96), (32, 64, 384, 96)),
    "resnet": (resnet, (4, 64, 64), (8, 96, 64)),
    "stack": (stack, (16, 16, 32, 4), (32, 32, 64, 6)),
}
SIZES = ["small", "large"]


def settings(name: str, size: str) -> dict[str, int]:
    """The arguments of a workload at one of its sizes."""
    function, *sizes = WORKLOADS[name]
    return dict(zip(inspect.signature(function).parameters, sizes[SIZES.index(size)], strict=False))


def make(name: str, size: str, **overrides: int) -> Workload:
    names = inspect.signature(WORKLOADS[name][0]).parameters
    if unknown := overrides.keys() - names:
        raise SystemExit(f"{name} has no size {min(unknown)!r}, only {', '.join(names)}")
    return WORKLOADS[name][0](**settings(name, size) | overrides)


def describe(name: str, size: str) -> str:
    return ", ".join(f"{argument} {value}" for argument, value in settings(name, size).items())
