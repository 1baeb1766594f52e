"""GPT-2, Llama and ResNet made of nnlib's layers, their published weights, and text generation."""

from nnlib.models.generation import generate
from nnlib.models.language import GPT2, Llama
from nnlib.models.pretrained import load_pretrained
from nnlib.models.resnet import ResNet

__all__ = ["GPT2", "Llama", "ResNet", "generate", "load_pretrained"]
