import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn

X = np.ones(2, np.float32)


class Shift(nn.Module):
    def __init__(self, by, then=jnp.positive):
        self.by = nn.Param(np.full(2, by, np.float32))
        self.then = then

    def __call__(self, x):
        return self.then(x + self.by)


def total(model, x):
    return model(x).sum()


def test_a_clean_model_has_none():
    assert nn.find_nan(nn.Sequential(Shift(1, jnp.sqrt)), X, loss_fn=total) is None


def test_it_names_the_innermost_layer_that_made_the_nan_not_those_that_pass_it_on():
    model = nn.Sequential(Shift(0), nn.Sequential(Shift(-2, jnp.sqrt), Shift(0)), Shift(0))
    assert nn.find_nan(model, X) == (
        "layers.1.layers.0",
        "Shift at 'layers.1.layers.0' produces the first NaN.",
    )


def test_code_between_layers_is_blamed_on_the_module_that_runs_it():
    found = nn.find_nan(nn.Sequential(Shift(-2), jnp.sqrt, Shift(0)), X)
    assert found == ("", "Sequential produces the first NaN, before it calls 'layers.2'.")


@pytest.mark.parametrize("remat", [False, True])
def test_it_names_the_layer_of_a_stack(remat):
    stack = nn.Stack([Shift(by, jnp.sqrt) for by in (0, 0, -5, 0)], remat=remat)
    assert (
        repr(nn.find_nan(stack, X, loss_fn=total)) == "Shift at 'layers' produces the first NaN, in call 3."
    )


def test_it_sees_inside_raw_transforms():
    def loss_fn(model, x):
        return jax.jit(jax.vmap(model))(np.stack([x, -x])).sum()

    assert nn.find_nan(nn.Sequential(Shift(0), Shift(0, jnp.sqrt)), X, loss_fn=loss_fn).path == "layers.1"


def test_it_tells_bad_inputs_and_bad_weights_from_bad_arithmetic():
    assert nn.find_nan(Shift(0), X * np.nan) == (None, "The inputs already hold NaN.")
    assert repr(nn.find_nan(Shift(np.nan), X)).endswith("Its by is not finite.")
    found = nn.find_nan(Shift(-2), X, loss_fn=lambda model, x: jnp.sqrt(model(x)).sum())
    assert found == (None, "The loss function produces the first NaN.")


def test_an_overflow_is_traced_to_its_source():
    overflow = Shift(1000, jnp.exp)
    assert repr(nn.find_nan(nn.Sequential(overflow), X)) == "Shift at 'layers.0' produces the first infinity."
    found = nn.find_nan(nn.Sequential(overflow, Shift(0, jnp.sin)), X)
    assert (
        found.path == "layers.1"
        and "Before that: Shift at 'layers.0' produces the first infinity" in found.message
    )


def test_an_infinity_that_does_no_harm_is_not_reported():
    assert nn.find_nan(nn.Sequential(Shift(-np.inf), Shift(0, jnp.exp)), X) is None


def test_it_follows_a_nan_that_only_the_backward_pass_makes():
    def norm(x):
        return jnp.sqrt(x * x)

    found = nn.find_nan(nn.Sequential(Shift(0), Shift(-1, norm), Shift(0)), X, loss_fn=total)
    assert found == ("layers.1", "Shift at 'layers.1' produces the first NaN in the backward pass.")
    found = nn.find_nan(nn.Sequential(Shift(-1, norm), Shift(0)), X, loss_fn=total)
    assert found == (
        "layers.0",
        "Shift at 'layers.0' produces the first NaN, in the gradient of 'layers.0.by'.",
    )


def test_layers_may_write_and_draw():
    class Noisy(nn.Module):
        def __init__(self):
            self.last = nn.Buffer(X)

        def __call__(self, x):
            nn.next_key()
            self.last = -x
            return jnp.sqrt(self.last)

    assert nn.find_nan(nn.Sequential(Noisy()), X).path == "layers.0"


def test_it_takes_only_a_module():
    with pytest.raises(TypeError, match=r"but got function.*loss_fn="):
        nn.find_nan(total, X)


def test_an_optimizer_repeats_its_next_step_with_the_same_keys():
    def loss_fn(model, x):
        drawn.append(jax.random.key_data(nn.next_key()))
        return total(model, x)

    drawn, opt = [], nn.Optimizer(nn.Sequential(Shift(-2, jnp.sqrt)), optax.sgd(0.1), rng=5)
    assert nn.find_nan(opt, X, loss_fn=loss_fn).path == "layers.0"
    opt.grad(loss_fn, X)
    np.testing.assert_array_equal(*drawn)
