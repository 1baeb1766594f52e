"""PyTorch's side of each comparison."""

import json

import pytest


def peers():
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


def randomised(model):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for name, x in model.state_dict().items():
        if x.is_floating_point():
            x.uniform_(*((0.5, 1.5) if name.endswith("running_var") else (-0.5, 0.5)))
    return model.eval()


def torch_resnet(depths, bottleneck, width, num_classes):
    """A ResNet under the names that timm and torchvision use."""
    torch = pytest.importorskip("torch")
    t = torch.nn

    class Block(t.Module):
        def __init__(self, inputs, inner, stride):
            super().__init__()
            outputs = inner * 4 if bottleneck else inner
            if bottleneck:
                self.conv1 = t.Conv2d(inputs, inner, 1, bias=False)
                self.conv2 = t.Conv2d(inner, inner, 3, stride, 1, bias=False)
                self.conv3, self.bn3 = t.Conv2d(inner, outputs, 1, bias=False), t.BatchNorm2d(outputs)
            else:
                self.conv1 = t.Conv2d(inputs, inner, 3, stride, 1, bias=False)
                self.conv2 = t.Conv2d(inner, inner, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = t.BatchNorm2d(inner), t.BatchNorm2d(inner)
            self.downsample = t.Sequential()
            if stride > 1 or inputs != outputs:
                self.downsample.extend(
                    [t.Conv2d(inputs, outputs, 1, stride, bias=False), t.BatchNorm2d(outputs)]
                )

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            if bottleneck:
                y = self.bn3(self.conv3(y.relu()))
            return (y + self.downsample(x)).relu()

    net, inputs = t.Sequential(), width
    net.conv1, net.bn1 = t.Conv2d(3, width, 7, 2, 3, bias=False), t.BatchNorm2d(width)
    net.act, net.pool = t.ReLU(), t.MaxPool2d(3, 2, 1)
    for stage, depth in enumerate(depths):
        layer = t.Sequential()
        for i in range(depth):
            layer.append(Block(inputs, width << stage, 2 if stage > 0 and i == 0 else 1))
            inputs = (width << stage) * (4 if bottleneck else 1)
        net.add_module(f"layer{stage + 1}", layer)
    net.mean, net.flat, net.fc = t.AdaptiveAvgPool2d(1), t.Flatten(), t.Linear(inputs, num_classes)
    return net.eval()


def write_json(path, value):
    path.write_text(json.dumps(value), "utf-8")
