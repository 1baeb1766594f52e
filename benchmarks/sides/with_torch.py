"""Eager PyTorch, as its tuning guide teaches: fused AdamW, channels-last images and fused attention."""

from collections.abc import Callable

import jax
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import spec
from benchmarks.sides.loop import Trainer


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


class Positions(nn.Module):
    def __init__(self, length: int, features: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(length, features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.table


class Attention(nn.Module):
    def __init__(self, features: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(features, 3 * features)
        self.out = nn.Linear(features, features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class LSTM(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden, batch_first=True)
        self.lstm.bias_hh_l0.requires_grad_(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0]


def build(layer: spec.Layer) -> nn.Module:
    match layer:
        case list():
            return nn.Sequential(*map(build, layer))
        case spec.Residual(body, shortcut):
            return Residual(build(body), shortcut and build(shortcut))
        case spec.TransformerBlock():
            return build(layer.parts)
        case spec.Stacked(block, depth):
            return build([block] * depth)
        case spec.Linear(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case spec.Conv(inputs, outputs, size, stride, groups):
            return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        case spec.MaxPool(size, stride, padding):
            return nn.MaxPool2d(size, stride, padding)
        case spec.GlobalMean():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case spec.BatchNorm(features):
            return nn.BatchNorm2d(features)
        case spec.LayerNorm(features):
            return nn.LayerNorm(features)
        case spec.Dropout(rate):
            return nn.Dropout(rate)
        case spec.ReLU():
            return nn.ReLU(inplace=True)
        case spec.GELU():
            return nn.GELU()
        case spec.Embedding(vocabulary, features):
            return nn.Embedding(vocabulary, features)
        case spec.Positions(length, features):
            return Positions(length, features)
        case spec.Attention(features, heads):
            return Attention(features, heads)
        case spec.LSTM(inputs, hidden):
            return LSTM(inputs, hidden)
    raise TypeError(f"no PyTorch layer for {layer}")


def eager_loop(workload: spec.Workload) -> Trainer:
    if jax.default_backend() != "cpu":
        raise NotImplementedError("The PyTorch side runs on the CPU only: leave it out with --sides.")
    torch.manual_seed(0)
    model = build(workload.model)
    x, y = torch.from_numpy(workload.x), torch.from_numpy(workload.y).long().flatten()
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.permute(0, 3, 1, 2)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, spec.LEARNING_RATE, weight_decay=spec.WEIGHT_DECAY, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Trainer(step, sum(param.numel() for param in params))


def eager_call(workload: spec.Workload) -> Callable[[], torch.Tensor]:
    model, x = build(workload.model).eval(), torch.from_numpy(workload.x)
    return torch.inference_mode()(lambda: model(x))
