import itertools
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib as nn
from nnlib.io.dtypes import aligned_bytes
from nnlib.training import program, runner
from nnlib.training.chunks import Chunk

RNG = np.random.default_rng(0)
BATCHES = [(RNG.normal(size=(4, 2)), RNG.normal(size=(4, 2)).astype(np.float32)) for _ in range(10)]
SHORT = tuple(x[:3] for x in BATCHES[0])


class Net(nn.Module):
    """Small, but it writes and draws."""

    def __init__(self):
        self.weight = nn.Param(np.float32([0.5, -1.0]))
        self.seen = nn.Buffer(np.float32(0))

    def __call__(self, x):
        if self.training:
            self.seen += x.sum()
            x = x + 0.1 * (jax.random.key_data(nn.next_key()) % 2)[None]
        return x * self.weight[None]


def loss_fn(model, x, y):
    return ((model(x) - y) ** 2).mean()


@jax.jit
def step(opt, x, y):
    return opt.step(loss_fn, x, y)


def plain(opt, batches, step=step):
    losses = []
    for batch in batches:
        opt, loss = step(opt, *batch)
        losses.append(loss)
    return opt, losses


def fit(*args, progress=False, **kwargs):
    return nn.fit(*args, progress=progress, **kwargs)


def cycle(count, batches=BATCHES):
    return itertools.islice(itertools.cycle(batches), count)


def assert_same(result, expected):
    (opt, history), (reference, losses) = result, expected
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-5)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6), opt, reference)


@pytest.fixture(scope="module")
def opt():
    return nn.Optimizer(Net(), optax.adam(0.05), rng=0)


@pytest.fixture(params=["many steps a dispatch", "one"])
def either_path(request, monkeypatch):
    if request.param == "one":
        monkeypatch.setattr(program.Program, "chunk", lambda _, __, ___, *batch: Chunk(*batch, 1, False))


def test_it_equals_the_plain_loop_with_a_short_last_batch(opt, either_path):
    batches = [*BATCHES, SHORT]
    assert_same(fit(opt, loss_fn, batches), plain(opt, batches))
    assert_same(fit(opt, loss_fn, batches, steps=150), plain(opt, cycle(150, batches)))


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(0, 90), st.none() | st.integers(1, 40))
def test_any_mix_of_shapes_and_pauses_equals_the_plain_loop(opt, is_short, steps, every):
    batches, pauses = [SHORT if short else BATCHES[i % 10] for i, short in enumerate(is_short)], []
    result = fit(
        opt, loss_fn, batches, steps, every=every, callbacks=[lambda o, _: pauses.append(int(o.count))]
    )
    assert_same(result, plain(opt, cycle(steps, batches)))
    assert pauses == [n for n in range(1, steps + 1) if n % (every or len(batches)) == 0 or n == steps]


def test_it_takes_device_arrays_dicts_python_numbers_and_no_arguments(opt):
    def by_name(model, batch):
        assert jax.typeof(batch["scale"]).weak_type
        return batch["scale"] * loss_fn(model, batch["x"], batch["y"])

    batches = [{"x": jnp.asarray(x), "y": y, "scale": 1.0} for x, y in BATCHES]
    assert_same(fit(opt, by_name, batches), plain(opt, BATCHES))
    assert_same(fit(opt, lambda model: loss_fn(model, *SHORT), [()], 9), plain(opt, [SHORT] * 9))


def test_it_takes_a_pytorch_loader(opt):
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(
        *(torch.tensor(np.concatenate(x)[:39]) for x in zip(*BATCHES, strict=True))
    )
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    assert_same(
        fit(opt, loss_fn, loader, 25), plain(opt, cycle(25, [(x.numpy(), y.numpy()) for x, y in loader]))
    )


def test_a_loader_may_reuse_its_memory(opt, either_path):
    def loader(batches):
        x, y = (aligned_bytes(a.nbytes).view(a.dtype).reshape(a.shape) for a in BATCHES[0])
        for x[:], y[:] in batches:
            yield x, y

    assert_same(fit(opt, loss_fn, loader(cycle(40))), plain(opt, cycle(40)))
    with pytest.raises(FloatingPointError) as caught:
        fit(opt, loss_fn, loader([BATCHES[0], (BATCHES[1][0], np.nan), *BATCHES]))
    assert np.isnan(caught.value.batch[1]).all()


def test_it_draws_no_batch_too_many_and_says_when_they_run_out(opt):
    batches = iter(BATCHES)
    fit(opt, loss_fn, batches, 7)
    with pytest.warns(UserWarning, match="ran out of batches after 3 of 7 steps"):
        assert len(fit(opt, loss_fn, batches, 7)[1]["loss"]) == 3
    with pytest.raises(ValueError, match=r"no batches.*empty once used"):
        fit(opt, loss_fn, batches)


def test_it_donates_its_own_copy_and_takes_many_steps_a_dispatch(opt, monkeypatch):
    inputs, run = [], program.Program.run
    monkeypatch.setattr(
        program.Program, "run", lambda self, o, *rest: inputs.append(o) or run(self, o, *rest)
    )
    monkeypatch.setattr(runner, "_DISPATCH_SECONDS", 1e6)
    kept = []
    fit(opt, loss_fn, BATCHES, 640, every=320, callbacks=[lambda o, _: kept.append(o)])
    assert len(inputs) < 16
    assert all(x.is_deleted() for x in jax.tree.leaves(inputs))
    assert [int(o.count) for o in (opt, *kept)] == [0, 320, 640]


def test_a_second_run_traces_nothing_unless_what_the_loss_names_has_changed(opt, monkeypatch):
    traces, step = [], nn.Optimizer._begin_step
    monkeypatch.setattr(nn.Optimizer, "_begin_step", lambda *a, **k: traces.append(1) or step(*a, **k))
    first = []
    for scale in (1.0, 1.0, 2.0):
        first.append(fit(opt, lambda *a: scale * loss_fn(*a), BATCHES)[1]["loss"][0])  # noqa: B023
    assert len(traces) == 2 and first[2] == pytest.approx(2 * first[0])


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # as in any donated loop, for the old state
def test_a_state_that_changes_type_in_the_first_step():
    tx = optax.GradientTransformation(lambda _: 0, lambda g, s, p=None: (g, s + 0.5))
    opt = nn.Optimizer(Net(), optax.chain(tx, optax.sgd(0.05)), rng=0)
    assert_same(fit(opt, loss_fn, BATCHES), plain(opt, BATCHES))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_batches_match_one_device_and_compile_once(opt, axis_type, caplog):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,))):
        sharded = nn.Optimizer(jax.device_put(Net(), jax.P()), optax.adam(0.05), rng=0)
        with jax.log_compiles():
            trained, history = fit(sharded, loss_fn, jax.device_put(BATCHES, jax.P("data")))
        assert caplog.text.count("Compiling jit(_steps)") == 1
        assert len(trained.model.weight.sharding.device_set) == 2
    np.testing.assert_allclose(history["loss"], plain(opt, BATCHES)[1], rtol=1e-5)


def test_aux_and_evaluation_go_into_the_history(opt):
    def with_aux(model, x, y):
        return loss_fn(model, x, y), {"mean": y.mean()}

    def evaluate(model):
        return {"loss": loss_fn(model, *SHORT), "seen": model.seen}

    done, history = fit(opt, with_aux, BATCHES, has_aux=True, microbatches=2, evaluate=evaluate, every=4)
    assert list(history) == ["loss", "mean", "eval/loss", "eval/seen"]
    np.testing.assert_allclose(history["mean"], [y.mean() for _, y in BATCHES], rtol=1e-5)
    assert history.steps("eval/loss").tolist() == [4, 8, 10] and history.steps().tolist() == [*range(1, 11)]
    assert history["eval/seen"][-1] == done.model.seen
    assert repr(history).startswith("History(10 steps, loss=")
    with pytest.raises(KeyError, match="no 'val'. It has 'loss', 'mean'"):  # noqa: RUF043
        history["val"]


def test_the_plot_puts_an_evaluation_beside_its_training_curve():
    pytest.importorskip("matplotlib").use("agg")
    history = nn.training.History()
    history.record(1, {"loss": np.geomspace(1, 1e-3, 1000), "accuracy": np.ones(1000)})
    history.record(1000, {"eval/loss": [0.5]})
    loss, accuracy = history.plot()
    assert (loss.get_title(), loss.get_yscale(), accuracy.get_title()) == ("loss", "log", "accuracy")
    np.testing.assert_array_equal(loss.lines[0].get_ydata(), history["loss"])
    assert loss.lines[-1].get_xydata().tolist() == [[1000, 0.5]]


def test_a_callback_may_stop_the_run_or_replace_the_optimizer(opt):
    stopped, _ = fit(opt, loss_fn, BATCHES, 100, callbacks=[lambda o, _: o.count >= 30])
    assert stopped.count == 30
    _, history = fit(opt, loss_fn, BATCHES, 20, callbacks=[lambda *_: opt])
    np.testing.assert_array_equal(history["loss"][:10], history["loss"][10:])


def test_the_progress_bar_counts_the_steps(opt, capsys):
    fit(opt, loss_fn, BATCHES, progress=True)
    assert "10/10" in (bar := capsys.readouterr().err) and "loss=" in bar


def test_a_resumed_run_equals_an_unbroken_one(opt, tmp_path):
    fit(opt, loss_fn, BATCHES, 13, checkpoints=tmp_path, every=5)
    resumed, history = fit(opt, loss_fn, BATCHES, 25, checkpoints=tmp_path, every=5)
    reference, losses = plain(opt, cycle(25))
    assert_same((resumed, history), (reference, losses[13:]))
    assert history.steps()[0] == 14 and nn.Checkpoints(tmp_path).steps() == [15, 20, 25]
    assert fit(opt, loss_fn, BATCHES, 25, checkpoints=tmp_path)[0].count == 25
    assert fit(resumed, loss_fn, BATCHES, 5, checkpoints=tmp_path)[0].count == 30
    with pytest.raises(ValueError, match=r"holds step 30, past step 20.*another folder"):
        fit(opt, loss_fn, BATCHES, 20, checkpoints=tmp_path)


def test_the_best_checkpoint_follows_the_evaluation(opt, tmp_path):
    checkpoints, scores = nn.Checkpoints(tmp_path, keep=1, best="max"), iter([1, 9, 2, 3, 4])
    fit(
        opt,
        loss_fn,
        BATCHES,
        evaluate=lambda _: {"a": 0, "loss": next(scores)},
        checkpoints=checkpoints,
        every=2,
    )
    assert checkpoints.steps() == [4, 10]


@pytest.mark.parametrize(("at", "bad"), [(0, np.nan), (37, np.nan), (99, np.inf)])
def test_a_non_finite_loss_names_its_step_and_keeps_the_state_before_it(opt, either_path, at, bad):
    batches = list(cycle(100))
    batches[at] = batches[at][0], np.full((4, 2), bad, np.float32)
    with pytest.raises(
        FloatingPointError, match=rf"loss is {bad} at step {at + 1}\b.*nn\.find_nan"
    ) as caught:
        fit(opt, loss_fn, batches)
    error = caught.value
    assert_same((error.opt, error.history), plain(opt, batches[:at]))
    assert error.step == at + 1
    np.testing.assert_array_equal(error.batch[1], batches[at][1])


def failing(error, count=23):
    yield from cycle(count)
    raise error


def test_an_interrupt_returns_and_saves_the_work_so_far(opt, tmp_path):
    result = fit(opt, loss_fn, failing(KeyboardInterrupt()), checkpoints=tmp_path)
    assert_same(result, plain(opt, cycle(23)))
    assert result[1].interrupted and nn.Checkpoints(tmp_path).steps() == [23]


def test_a_signal_between_a_donation_and_its_result_loses_nothing(opt, monkeypatch):
    def run_then_signal(*args, run=program.Program.run, calls=itertools.count()):  # noqa: B008
        result = run(*args)
        if next(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(program.Program, "run", run_then_signal)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trained, history = fit(opt, loss_fn, itertools.cycle(BATCHES))
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert history.interrupted and trained.count >= 5
    assert_same((trained, history), plain(opt, cycle(int(trained.count))))


def test_it_runs_on_another_thread(opt):
    results = []
    thread = threading.Thread(target=lambda: results.append(fit(opt, loss_fn, BATCHES)))
    thread.start(), thread.join()
    assert_same(results[0], plain(opt, BATCHES))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (OSError, lambda: {"batches": failing(OSError())}),
        (TypeError, lambda: {"batches": [*cycle(23), (np.ones((4, 3)), np.ones((4, 3)))]}),
        (TypeError, lambda: {"batches": [*cycle(23), ("a.png", np.ones((4, 2)))]}),
        (ZeroDivisionError, lambda: {"batches": cycle(99), "every": 23, "callbacks": [lambda *_: 1 / 0]}),
    ],
    ids=["loader", "shape", "text", "callback"],
)
def test_any_other_failure_keeps_the_work_on_the_error(opt, kind, arguments):
    with pytest.raises(kind, match=r"kept its work up to step 23 as error\.opt") as caught:
        fit(opt, loss_fn, **arguments())
    assert_same((caught.value.opt, caught.value.history), plain(opt, cycle(23)))


def test_a_failure_on_the_device_falls_back_on_the_last_backup(opt, monkeypatch):
    def check(y):
        if y.any() == 0:
            raise MemoryError
        return y

    def checked(model, x, y):
        return loss_fn(model, x, jax.pure_callback(check, y, y))

    monkeypatch.setattr(runner, "_BACKUP_SECONDS", 0)
    monkeypatch.setattr(runner, "_BACKUP_SHARE", np.inf)
    with pytest.raises(Exception, match="MemoryError") as caught:
        fit(opt, checked, [*cycle(23), (BATCHES[0][0], np.zeros((4, 2), np.float32))])
    error = caught.value
    assert error.opt.count > 0
    assert_same((error.opt, error.history), plain(opt, cycle(int(error.opt.count))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"opt": Net()}, r"takes an Optimizer, but got Net\. Pass nn\.Optimizer"),
        ({"batches": BATCHES[0]}, r"looks like one batch.*\[\(x, y\)\]"),
        ({"batches": BATCHES[0][0]}, "this ndarray looks like one batch"),
        ({"steps": 2.5}, "at least 0 for steps, but got 2.5"),
        ({"every": 0}, "at least 1 for every"),
        ({"evaluate": BATCHES}, "needs functions for loss_fn, evaluate and callbacks"),
        ({"evaluate": lambda model: model.weight}, r"gave float32\[2\] for 'eval'"),
        ({"loss_fn": lambda *a: (loss_fn(*a), a[1]), "has_aux": True}, r"float32\[4,2\] as 'aux'\. Reduce"),
        ({"loss_fn": lambda *a: (loss_fn(*a), {"loss": 0.0}), "has_aux": True}, "as 'loss'. Rename"),
    ],
)
def test_bad_arguments_say_what_to_do(opt, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"opt": opt, "loss_fn": loss_fn, "batches": BATCHES} | arguments)


def test_an_abstract_optimizer_is_refused(opt):
    with pytest.raises(TypeError, match=r"one concrete Optimizer.*your own loop"):
        fit(jax.eval_shape(lambda: opt), loss_fn, BATCHES)


@pytest.mark.parametrize(
    "tx",
    [optax.adamw(0.1), optax.sgd(0.1, 0.9), optax.lamb(0.1), optax.lbfgs(), nn.fused_adam(0.1, amsgrad=True)],
    ids=["adamw", "momentum", "lamb", "lbfgs", "amsgrad"],
)
@pytest.mark.parametrize("loss_scale", [False, True])
def test_no_transformation_takes_the_step_whose_loss_is_not_finite(tx, loss_scale):
    def bad_on_demand(model, x, extra):
        return (model(x) ** 2).mean() + extra  # the gradients stay finite

    model = nn.Sequential(nn.Linear(2, 3, key=0), nn.BatchNorm(3), nn.Linear(3, 1, key=1))
    opt = nn.Optimizer(model, tx, loss_scale=loss_scale)
    batches = [(x, np.float32(np.inf if i == 2 else 0)) for i, (x, _) in enumerate(BATCHES[:5])]
    with pytest.raises(FloatingPointError, match="at step 3") as caught:
        fit(opt, bad_on_demand, batches)
    before, _ = fit(opt, bad_on_demand, batches[:2])
    jax.tree.map(np.testing.assert_array_equal, caught.value.opt, before)


def test_a_large_optimizer_takes_one_step_a_dispatch(opt, monkeypatch):
    monkeypatch.setattr(program, "_MOST_STATE", 0)
    assert program._plan([], opt, list(BATCHES[0]))[0] == 1
    monkeypatch.undo()
    assert program._plan([], opt, list(BATCHES[0]))[0] > 1
