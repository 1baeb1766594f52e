import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn


class Net(nn.Module):
    def __init__(self, size=2, rate=0.1, fill=0.0):
        self.weight = nn.Param(np.full(size, fill, np.float32))
        self.drop = nn.Dropout(rate)


def placed(model, where):
    return jax.device_put(model, where)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: Net(fill=1.0), {}),
        (lambda: Net(rate=0.2), {"drop.rate": ("0.1", "0.2")}),
        (lambda: Net(size=3), {"weight": ("Param float32[2]", "Param float32[3]")}),
        (lambda: nn.freeze(Net(), "weight"), {"weight": ("Param float32[2]", "Frozen float32[2]")}),
        (lambda: nn.eval_mode(Net(), nn.Dropout), {"drop.training": ("True", "False")}),
        (lambda: nn.replace(Net(), {"drop": nn.GELU()}), {"drop": ("a Dropout", "a GELU")}),
        (
            lambda: jax.tree.map(lambda _: jnp.full(2, 0.0), Net()),
            {"weight": ("strongly typed", "weakly typed")},
        ),
        (lambda: placed(Net(), jax.devices()[1]), {"weight": ("on cpu:0", "on cpu:1")}),
        (
            lambda: placed(Net(), jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))),
            {"weight": ("on cpu:0", "P('data',) on data=2")},
        ),
    ],
)
def test_it_finds_a_difference_just_where_jit_compiles_again(change, expected):
    a, b = Net(), change()
    assert nn.diff(a, b) == expected
    fn = jax.jit(lambda model: model.weight)
    fn(a), fn(b)
    assert fn._cache_size() == 1 + bool(expected)


def test_values_are_compared_on_request_and_nan_equals_nan():
    assert "values=True" in repr(nn.diff(Net(), Net(fill=0.5)))
    assert nn.diff(Net(), Net(fill=0.5), values=True) == {"weight": ("2 of 2 values differ", "by up to 0.5")}
    assert repr(nn.diff(Net(fill=np.nan), Net(fill=np.nan), values=True)) == "No difference."
    assert nn.diff({"k": jax.random.key(0)}, {"k": jax.random.key(1)}, values=True).keys() == {"k"}


def test_optimizers_differ_by_their_public_paths():
    opt = nn.Optimizer(Net(), optax.sgd(0.1))
    assert not nn.diff(opt, nn.Optimizer(Net(), optax.sgd(0.1)))
    assert list(nn.diff(opt, opt.with_model(Net(rate=0.2)))) == ["model.drop.rate"]
    assert list(nn.diff([opt], [opt.with_model(Net(fill=1.0))], values=True)) == ["0.model.weight"]
    assert list(nn.diff(opt, nn.Optimizer(Net(), optax.sgd(0.2)))) == ["tx"]


def test_a_long_table_is_abridged_and_names_stay_text():
    found = nn.diff(*(nn.Sequential(*[nn.Dropout(rate) for _ in range(100)]) for rate in (0.1, 0.2)))
    assert len(found) == 100 and len(repr(found).splitlines()) < 25 and "84 more" in repr(found)
    assert "<b>" not in nn.diff({"<b>": Net()}, {"<b>": Net(3)})._repr_html_()
