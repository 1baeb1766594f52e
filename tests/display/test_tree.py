import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import treescope

import nnlib as nn
from nnlib.display import tree


class Leaf(nn.Module):
    def __init__(self, value):
        self.weight = nn.Param(value)

    def __call__(self, x):
        return x


class Net(nn.Module):
    def __init__(self):
        self.first = Leaf(np.array([1.0, np.nan, 3.0, 5.0], np.float32))
        self.again = self.first
        self.fixed = nn.Frozen(np.ones((600, 600), jnp.bfloat16))
        self.count = np.int32([7])
        self.key = jax.random.key(0)
        self.phase = nn.Buffer(np.ones(2, np.complex64))
        self.empty = nn.Buffer(np.ones(0, np.float32))
        self.drop = nn.eval_mode(nn.Dropout(0.25))


def text(shown):
    """The view, as far as it is unfolded at first."""
    return treescope.lowering.render_to_text_as_root(tree.render(shown))


def test_the_view_shows_kinds_sharing_modes_and_values():
    view = text(Net())
    for expected in [
        "4 trainable, 360,000 frozen",
        "again=<shared with first>",
        "fixed=Frozen bfloat16[600,600]  # one corner: 1 ± 0",
        "count=Buffer int32[1]  # 7",
        "Dropout(rate=0.25, training=False)",
    ]:
        assert expected in view
    assert "Param float32[4]  # 3 ± 1.6, from 1 to 5 1 not finite" in text(Net().first)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("rows", [8, 2**17])
def test_the_view_shows_sharding(axis_type, rows):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        layer = jax.device_put(Leaf(np.ones((rows, 4), np.float32)), jax.P("data"))
        assert "P('data',) on data=4" in text(layer)
        assert "on each device" in text(nn.Sequential(layer))
        assert layer._repr_html_()


def test_abstract_traced_and_donated_models_show_their_shapes():
    model = Leaf(np.ones(3, np.float32))
    views = [text(jax.eval_shape(lambda: model))]
    jax.make_jaxpr(lambda traced: views.append(text(traced)))(model)
    views.append(text(jax.tree.map(lambda x: None, model)).replace("None", "float32[3]"))
    model.weight.delete()
    assert all("Param float32[3]\n" in view for view in views)
    assert "Param float32[3] donated" in text(model)


def test_an_optimizer_shows_its_parts_and_no_packing():
    opt = nn.Optimizer(
        nn.Sequential(Leaf(np.ones(3, np.float32)), Leaf(np.ones(2, np.float32))), optax.adam(0.1)
    )
    view = text(opt)
    assert "count=int32[]  # 0" in view and "Leaf(weight=float32[3])" in view and "# 5 arrays" in view
    jax.tree.map(lambda x: x.delete(), opt)
    assert "shapes only" in text(opt) and opt._repr_html_()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from its own first look at NumPy
def test_treescope_itself_can_show_a_model_in_a_container():
    assert "Leaf(" in treescope.render_to_text({"model": Leaf(np.ones(2, np.float32))})


@pytest.mark.parametrize("width", [10, 10_000])
def test_the_view_of_ten_thousand_modules_is_bounded(width, monkeypatch):
    layers = [nn.GELU() for _ in range(10_000)]
    while len(layers) > 1:
        layers = [nn.Sequential(*layers[i : i + width]) for i in range(0, len(layers), width)]
    rows, named = [], tree._named
    monkeypatch.setattr(tree, "_named", lambda *args: rows.append(args[0]) or named(*args))
    view = text(layers[0])
    assert len(rows) < 3100 and len(view.splitlines()) < 60
    assert width == 10 or "9,984 more, from layers.12" in view
