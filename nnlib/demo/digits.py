"""Train a small convolutional network on the handwritten digits that scikit-learn ships."""

import argparse
import importlib.util

import jax
import numpy as np
import optax
from tqdm import trange

import nnlib as nn

BATCH = 64
CREDIT = (
    "Data: Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak\n"
    "(UCI Machine Learning Repository), in the copy that scikit-learn ships."
)

Examples = tuple[np.ndarray, np.ndarray]


class Net(nn.Module):
    """Two convolutions with BatchNorm, then max pooling, dropout and a linear classifier."""

    def __init__(self, key: int) -> None:
        keys = nn.Keys(key)
        self.conv1 = nn.Conv(1, 16, (3, 3), key=keys, use_bias=False)
        self.norm1 = nn.BatchNorm(16)
        self.conv2 = nn.Conv(16, 32, (3, 3), key=keys, use_bias=False)
        self.norm2 = nn.BatchNorm(32)
        self.pool = nn.MaxPool((2, 2))
        self.drop = nn.Dropout(0.25)
        self.out = nn.Linear(4 * 4 * 32, 10, key=keys)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.nn.relu(self.norm1(self.conv1(x)))
        x = self.pool(jax.nn.relu(self.norm2(self.conv2(x))))
        return self.out(self.drop(x.reshape(*x.shape[:-3], -1)))


def loss_fn(model: Net, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@jax.jit(donate_argnums=0)
def step(opt: nn.Optimizer, x: jax.Array, y: jax.Array) -> tuple[nn.Optimizer, jax.Array]:
    return opt.step(loss_fn, x, y)


@jax.jit
def predict(model: Net, x: jax.Array) -> jax.Array:
    return nn.eval_mode(model)(x).argmax(-1)


def load() -> tuple[Examples, Examples]:
    """The training examples, and a random fifth held out from them: the same fifth on every run."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target.astype(np.int32)
    held_out, training = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 5])
    return (x[training], y[training]), (x[held_out], y[held_out])


def train(x: np.ndarray, y: np.ndarray, *, epochs: int, seed: int) -> Net:
    """A network fitted to the examples, with a progress bar on stderr."""
    batches = len(x) // BATCH
    schedule = optax.cosine_decay_schedule(1e-2, epochs * batches)
    opt = nn.Optimizer(Net(key=seed), optax.adamw(schedule), rng=seed)
    rng = np.random.default_rng(seed)
    with trange(epochs, desc="Training", unit="epoch") as progress:
        for _ in progress:
            losses = []
            for batch in rng.choice(len(x), (batches, BATCH), replace=False):
                opt, loss = step(opt, x[batch], y[batch])
                losses.append(loss)
            progress.set_postfix(loss=f"{np.mean(losses):.3f}")
    return opt.model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m nnlib.demo", description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="passes over the data (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights, the batches and dropout")
    options = parser.parse_args(argv)
    if options.epochs < 1 or not 0 <= options.seed < 2**31:
        parser.error("--epochs must be at least 1, and --seed from 0 to 2**31 - 1")
    if importlib.util.find_spec("sklearn") is None:
        raise SystemExit("The demo needs scikit-learn for its data: pip install scikit-learn")

    training, (x, y) = load()
    print(CREDIT)
    print(f"{len(training[0]):,} images of 8 x 8 pixels to train on, and {len(x)} held out.", flush=True)
    model = train(*training, epochs=options.epochs, seed=options.seed)
    print(f"Held-out accuracy: {np.mean(np.asarray(predict(model, x)) == y):.1%}")
