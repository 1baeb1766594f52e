import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib as nn


def abstract(make):
    return jax.eval_shape(make)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


class Net(nn.Module):
    def __init__(self):
        keys = nn.Keys(0)
        self.conv = nn.freeze(nn.Conv(2, 4, (3, 3), key=keys), ...)
        self.norm = nn.BatchNorm(4)
        self.drop = nn.Dropout(0.5)
        self.mix = nn.Linear(4, 4, key=keys)
        self.again = self.mix
        self.stack = nn.Stack([nn.Linear(4, 4, key=keys) for _ in range(3)])
        self.heads = {"<img src=x onerror=alert(1)>": nn.Linear(4, 2, key=keys)}

    def __call__(self, x, *, pool="mean"):
        x = getattr(self.drop(self.norm(self.conv(x))), pool)((1, 2))
        (head,) = self.heads.values()
        return head(self.stack(self.again(self.mix(x))))


@pytest.fixture(scope="module")
def net():
    return abstract(Net)


def test_counts_need_no_inputs_and_take_shared_parameters_once(net):
    summary = nn.summary(net)
    assert summary.total == ("Net", (), 8 + 20 + 60 + 10, 76, 8, 4 * (98 + 76 + 8), None)
    assert summary.rows["again"].module == "shared with mix"
    assert summary.rows["again"].trainable == 0
    assert "174 parameters: 98 trainable, 76 frozen. 728 B." in repr(summary)
    assert "FLOPs" not in repr(summary)


def test_shapes_and_flops_come_from_a_trace_that_computes_nothing(net):
    rows = nn.summary(net, floats(1, 10**5, 10**5, 2), pool="max").rows
    assert rows["conv"].outputs == ("float32[1,100000,100000,4]",)
    assert rows["conv"].flops == 2 * 10**10 * 4 * 18
    assert (rows["mix"].flops, rows["stack"].flops, rows["norm"].flops) == (2 * 32, 3 * 32, 0)
    assert rows[""].flops == rows["conv"].flops + 5 * 32 + 16


def test_a_second_summary_is_not_served_from_a_trace_cache():
    class Jitted(nn.Module):
        def __init__(self):
            self.inner = nn.Linear(2, 3, key=0)

        def __call__(self, x):
            return call(self.inner, x)

    call = jax.jit(lambda layer, x: layer(x))
    model = abstract(Jitted)
    for _ in range(2):
        assert nn.summary(model, floats(2)).rows["inner"][1::5] == (("float32[3]",), 12)


def test_a_branch_counts_its_dearest_arm_and_vmap_each_lane():
    class Either(nn.Module):
        def __init__(self):
            self.small, self.large = nn.Linear(2, 2, key=0), nn.MLP(2, 8, 2, key=1)

        def __call__(self, x):
            return nn.cond(x.sum() > 0, nn.vmap(self.small), nn.vmap(self.large), x)

    assert nn.summary(abstract(Either), floats(5, 2)).total.flops == 5 * 2 * (16 + 16)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.sampled_from([1, 2, 4]), st.booleans())
def test_flops_match_pytorch(batch, size, stride, groups, transposed):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    groups = 1 if transposed else groups
    size = stride if transposed else size  # so that no tap falls on the padding
    ours, theirs = (nn.ConvTranspose, torch.nn.ConvTranspose2d) if transposed else (nn.Conv, torch.nn.Conv2d)
    options = {"stride": stride, "padding": 0, "groups": groups}
    model = abstract(
        lambda: nn.Sequential(ours(4, 8, (size, size), key=0, **options), nn.Linear(8, 3, key=1))
    )
    with FlopCounterMode(display=False) as counter:
        torch.nn.Linear(8, 3)(theirs(4, 8, size, **options)(torch.zeros(batch, 4, 7, 7)).movedim(1, -1))
    assert nn.summary(model, floats(batch, 7, 7, 4)).total.flops == counter.get_total_flops()


def test_names_stay_text_in_the_html(net):
    html = nn.summary(net)._repr_html_()
    assert "<img" not in html and "heads.&lt;img src=x onerror=alert(1)&gt;" in html


def test_depth_limits_the_table_but_not_the_rows(net):
    summary = nn.summary(net, depth=1)
    assert "stack.layers" not in repr(summary) and "stack.layers" in summary.rows


def test_a_long_list_is_abridged_and_still_adds_up():
    layer = abstract(lambda: nn.Linear(2, 2, key=0))
    lines = repr(
        nn.summary(nn.Sequential(*[jax.tree.map(lambda x: x, layer) for _ in range(1000)]))
    ).splitlines()
    assert len(lines) < 25
    assert [line.split()[1:4] for line in lines if line.startswith("...")] == [["984", "more", "5,904"]]


def test_a_sharded_model_reports_its_bytes_on_each_device():
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((4,), ("data",)), jax.P("data"))
    model = abstract(lambda: nn.Linear(8, 8, key=0))
    model = jax.tree.map(lambda x: x.update(sharding=sharding), model)
    assert "288 B, 72 B on each device" in repr(nn.summary(model))


def test_only_a_module_has_a_summary():
    with pytest.raises(TypeError, match=r"takes a module, but got ndarray.*opt\.model"):
        nn.summary(np.ones(2))
