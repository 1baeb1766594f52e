"""Statistical tests of the hashed generator. Each limit is about five standard errors."""

import math

import jax
import numpy as np
import pytest

from nnlib.kernels.dropout import keep_mask
from nnlib.kernels.random import hashed_bits, random_bits, random_normal, random_uniform

SIZE = 2**16
KEYS = jax.random.split(jax.random.key(0), 32)


@pytest.fixture(scope="module")
def bits():
    """One stream in each row."""
    return np.asarray(jax.jit(jax.vmap(lambda key: random_bits(key, (SIZE,))))(KEYS))


def signs(words):
    """Each bit as 1 or -1, along a new last axis."""
    return 2 * np.unpackbits(words[..., None].view(np.uint8), axis=-1).astype(np.float32) - 1


def chi_squared_score(cells, count):
    """How many standard errors the histogram of `cells` is from flat."""
    observed = np.bincount(cells.ravel(), minlength=count)
    return (((observed - observed.mean()) ** 2).sum() / observed.mean() - count + 1) / math.sqrt(
        2 * count - 2
    )


def test_every_bit_is_fair_and_unrelated_to_the_others(bits):
    columns = signs(bits[:4]).reshape(-1, 32)
    assert abs(columns.mean(0)).max() < 5 / len(columns) ** 0.5
    assert abs(columns.T @ columns / len(columns) - np.eye(32)).max() < 5 / len(columns) ** 0.5


@pytest.mark.parametrize("lag", [1, 2, 3, 7, 32, 64, 256, 768, 1024, 4096, 2**15])
def test_pairs_of_positions_are_uniform(bits, lag):
    top = bits >> 26
    assert abs(chi_squared_score(top[:, :-lag] << 6 | top[:, lag:], 2**12)) < 5


def test_runs_of_a_mask_are_uniform(bits):
    assert abs(chi_squared_score(np.packbits(bits >> 31).view(np.uint16), 2**16)) < 5


def test_no_stream_is_correlated_with_a_shift_of_itself_or_another(bits):
    spectra = np.fft.rfft(2.0 * (bits >> 31) - 1)
    own = np.fft.irfft(spectra * spectra.conj())[:, 1:]
    other = np.fft.irfft(spectra[1:] * spectra[:-1].conj())
    assert max(abs(own).max(), abs(other).max()) < 6 * SIZE**0.5  # The largest of three million.


def test_each_position_is_fair_across_keys():
    keys = jax.random.split(jax.random.key(1), 4096)
    top = 2.0 * (np.asarray(jax.jit(jax.vmap(lambda key: random_bits(key, (64,))))(keys)) >> 31) - 1
    assert abs(top.mean(0)).max() < 5 / 64
    assert abs(top.T @ top / 4096 - np.eye(64)).max() < 5 / 64


def test_each_bit_of_the_counter_flips_half_of_the_output():
    counters = np.arange(4096, dtype=np.uint32) * np.uint32(104_729)
    flips = np.uint32([0, *(1 << np.arange(32))])[:, None]
    words = np.asarray(jax.jit(hashed_bits)(KEYS[0], counters ^ flips))
    assert abs(signs(words[1:] ^ words[0]).mean(1)).max() < 5 / 64


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.9])
def test_mask_rate(rate):
    mask = np.asarray(jax.jit(keep_mask, static_argnums=(1, 2))(KEYS[0], rate, (1024, 1024)))
    assert abs(1 - mask.mean() - rate) < 5 * math.sqrt(rate * (1 - rate) / mask.size)


def test_uniform_and_normal_follow_their_distributions():
    uniform = np.float64(random_uniform(KEYS[0], (SIZE,), np.float32, 3.0))
    normal = np.float64(random_normal(KEYS[1], (SIZE,), np.float32, 3.0))
    for unit in [uniform / 3, np.vectorize(math.erf)(normal / 3 / math.sqrt(2))]:
        assert abs(chi_squared_score(((unit + 1) * 128).astype(int), 256)) < 5
