import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib as nn
from nnlib.models import GPT2, Llama, generate
from nnlib.models.generation import _continue
from nnlib.models.sampling import _nucleus_floor, choose

PROMPTS = np.array([[3, 9, 7, 1], [8, 8, 2, 11]])


def randomised(build):
    rng = np.random.default_rng(1)

    def draw(path, x):
        # Large biases or gains would make one token win whatever came before it.
        name = jax.tree_util.keystr(path)
        mean, scale = (0, 0.1) if "bias" in name else (1, 0.1) if "norm" in name else (0, 1)
        return jax.device_put(rng.normal(mean, scale, x.shape).astype(x.dtype))

    return jax.tree.map_with_path(draw, jax.eval_shape(build))


@pytest.fixture(scope="module")
def gpt2():
    sizes = dict(features=8, depth=1, num_heads=2, max_length=32)
    return randomised(lambda: GPT2(12, **sizes, tied=False, dropout=0.5, key=0))


@jax.jit
def likeliest(model, tokens):
    return nn.eval_mode(model)(tokens).argmax(-1)


def assert_greedy(model, out, time):
    """Each new token is what a whole pass, with no cache, predicts from those before it."""
    out = np.asarray(out)
    np.testing.assert_array_equal(
        out[..., time:], np.asarray(likeliest(model, out[..., :-1]))[..., time - 1 :]
    )
    assert len(np.unique(out[..., time:])) > 2


def test_greedy_tokens_follow_the_prompt_and_one_program_serves_like_sizes(gpt2):
    out = np.asarray(generate(gpt2, PROMPTS, 10))
    np.testing.assert_array_equal(out[:, :4], PROMPTS)
    assert_greedy(gpt2, out, 4)
    programs = _continue._cache_size()
    np.testing.assert_array_equal(generate(gpt2, out[:, :7].tolist(), 3), out[:, :10])
    np.testing.assert_array_equal(generate(gpt2, PROMPTS, 1, temperature=0), out[:, :5])
    np.testing.assert_array_equal(generate(gpt2, PROMPTS, 0), PROMPTS)
    assert _continue._cache_size() == programs


def test_left_padding_changes_nothing_also_under_jit():
    model = randomised(lambda: Llama(12, features=8, depth=1, num_heads=2, num_kv_heads=1, hidden=8, key=0))
    mask = np.array([[True] * 4, [False, False, True, True]])
    out = np.asarray(jax.jit(lambda m, x, mask: generate(m, x, 8, key_mask=mask))(model, PROMPTS, mask))
    assert_greedy(model, out[1, 2:], 2)


def test_a_model_that_is_split_between_devices_gives_the_same_tokens(gpt2):
    specs = {
        ("*.up.weight", "head.weight"): jax.P(None, "model"),
        "*.down.weight": jax.P("model"),
        ...: jax.P(),
    }
    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        out = generate(nn.shard(gpt2, specs), PROMPTS, 10, top_k=1, top_p=0.9, rng=0)
    np.testing.assert_array_equal(out, generate(gpt2, PROMPTS, 10))


def test_a_model_of_ones_own_may_use_every_position():
    def build():
        blocks = nn.Stack([nn.TransformerBlock(8, 2, 8, key=i, causal=True) for i in range(2)])
        layers = (
            nn.Embedding(12, 8, key=0),
            nn.LearnedPositions(11, 8, key=0),
            blocks,
            nn.Linear(8, 12, key=0),
        )
        return nn.Sequential(*layers)

    model = randomised(build)
    assert_greedy(model, generate(model, PROMPTS[0], 8), 4)
    with pytest.raises(ValueError, match="cannot add 9 tokens to 4: the model has 11 positions"):
        generate(model, PROMPTS[0], 9)


def test_a_finished_sequence_repeats_its_last_token(gpt2):
    free = np.asarray(generate(gpt2, PROMPTS, 10))
    for stop in np.unique(free[:, 4:]):
        expected = free.copy()
        expected[:, 4:][np.cumsum(free[:, 4:] == stop, -1) > 0] = stop
        np.testing.assert_array_equal(generate(gpt2, PROMPTS, 10, eos_id=stop), expected)


def test_sampling_repeats_with_its_seed_and_draws_afresh_for_each_row_and_step(gpt2):
    def sample(rng, temperature=1e6, top_p=0.99):
        prompts = PROMPTS[[0, 0]]
        return np.asarray(generate(gpt2, prompts, 10, temperature=temperature, top_p=top_p, rng=rng))[:, 4:]

    out = sample(0)
    np.testing.assert_array_equal(sample(0), out)
    assert (sample(1) != out).any()
    assert (out[0] != out[1]).any()
    assert len(np.unique(out[0])) > 3
    for narrow in sample(0, temperature=1e-6), sample(0, temperature=None, top_p=1e-6):
        np.testing.assert_array_equal(narrow[0], np.asarray(generate(gpt2, PROMPTS, 10))[0, 4:])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [(0.5, 9, None, [1, 16, 4, 9]), (1.0, 2, None, [0, 4, 0, 3]), (0.5, 3, 0.85, [0, 16, 0, 9])],
)
def test_samples_follow_the_filtered_distribution(temperature, top_k, top_p, weights):
    logits = np.log(np.tile(np.float32([1, 4, 2, 3]), (4000, 1)))
    tokens = jax.jit(lambda x: choose(x, jax.random.key(0), temperature, top_k, top_p))(logits)
    shares, expected = np.bincount(tokens, minlength=4) / 4000, np.divide(weights, sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


nucleus_floor = jax.jit(_nucleus_floor)


@given(st.integers(0, 1000), st.floats(0.01, 0.99))
def test_the_nucleus_is_the_shortest_sorted_run_that_reaches_top_p(seed, top_p):
    weights = np.random.default_rng(seed).dirichlet(np.full(50, 0.3)).astype(np.float32)
    ordered = np.sort(weights)[::-1]
    assert nucleus_floor(weights, top_p) == ordered[np.searchsorted(ordered.cumsum(dtype=float), top_p)]


def test_a_token_outside_the_vocabulary_is_an_error(gpt2):
    with pytest.raises(ValueError, match=r"logits of NaN.*in the vocabulary"):
        generate(gpt2, PROMPTS + 1, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens to be an int of 0 or more"),
        ({"temperature": -1}, "temperature of 0 or more"),
        ({"top_k": 0}, "top_k to be an int of 1 or more"),
        ({"top_p": 90}, "top_p to be above 0 and at most 1"),
        ({"top_k": 5}, "so pass rng="),
        ({"tokens": [[]]}, "integer tokens"),
        ({"tokens": "Hello"}, "integer tokens"),
        ({"key_mask": np.ones((2, 4), int)}, "Pass attention_mask == 1"),
        ({"key_mask": PROMPTS > 1}, "Pad on the left"),
    ],
)
def test_bad_arguments_are_named(gpt2, options, message):
    with pytest.raises(ValueError, match=message):
        generate(gpt2, **{"tokens": PROMPTS, "max_new_tokens": 3, **options})


def test_a_model_that_gives_no_logits_is_named():
    layers = lambda: (nn.Embedding(12, 4, key=0), nn.MultiHeadAttention(4, 1, key=0, causal=True))  # noqa: E731
    with pytest.raises(TypeError, match="one array of logits for each"):
        generate(randomised(lambda: nn.Sequential(*layers(), jnp.sum)), PROMPTS, 3)
