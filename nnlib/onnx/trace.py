"""Stage 1: trace the model to a jaxpr, and name its inputs, outputs and weights."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from nnlib.core import Module, modules, state
from nnlib.core.layout import dotted, join
from nnlib.kernels.dispatch import plain_forms
from nnlib.onnx.errors import ExportError
from nnlib.onnx.program import is_real
from nnlib.onnx.sizes import Source, evaluate, find_sources, is_static


@dataclasses.dataclass
class Traced:
    function: Callable[..., list[Any]]  # the model, from flat inputs to flat outputs
    jaxpr: Any
    examples: list[np.ndarray]
    input_names: list[str]
    output_names: list[str]
    paths: dict[int, str]  # each weight's dotted path, by the id of its array
    sources: dict[str, Source]
    free_sizes: dict[str, int]  # in the examples
    constraints: Sequence[str]


def trace(
    model: Callable[..., Any], inputs: tuple[Any, ...], shapes: Any, constraints: Sequence[str]
) -> Traced:
    if not callable(model):
        raise ExportError(
            f"Export takes a model, a method or a function first, but got {type(model).__name__}."
        )
    owners = list(_modules_of(model))
    _check_eval_mode(owners)
    paths = {id(x): join(name, path) for name, owner in reversed(owners) for path, x in state(owner).items()}
    names = _parameter_names(model, len(inputs))
    input_names = [
        join(name, dotted(keys))
        for name, tree in zip(names, inputs, strict=True)
        for keys, _ in jax.tree.leaves_with_path(tree)
    ]
    leaves, structure = jax.tree.flatten(inputs)
    examples = [_as_example(name, leaf) for name, leaf in zip(input_names, leaves, strict=True)]
    specs = _specs(structure.unflatten(examples), shapes, constraints)
    sources = find_sources(spec.shape for spec in specs)
    free_sizes = {name: (examples[i].shape[axis] - b) // a for name, (i, axis, a, b) in sources.items()}
    _check_sizes(input_names, examples, specs, free_sizes, constraints)
    output_names: list[str] = []

    def function(*flat: Any) -> list[Any]:
        results = jax.tree.leaves_with_path(model(*structure.unflatten(flat)))
        output_names[:] = [_output_name(keys) for keys, _ in results]
        return [result for _, result in results]

    try:
        with plain_forms():
            jaxpr = jax.make_jaxpr(function)(*specs)
    except InconclusiveDimensionOperation as error:
        raise ExportError(
            f"The model depends on the size of a free axis: {str(error).splitlines()[0]}\n"
            "State its range, as in constraints=['time <= 1024'], or leave that axis fixed with '_'."
        ) from error
    except TypeError as error:
        if sources:
            error.add_note(
                f"The sizes {', '.join(sources)} are symbols during the export, which int, range and NumPy cannot "
                "take. If that is the cause, leave those axes fixed with '_' in `shapes`."
            )
        raise
    if not output_names:
        raise ExportError("The model returned no arrays, so there is nothing to export.")
    return Traced(
        function, jaxpr, examples, input_names, list(output_names), paths, sources, free_sizes, constraints
    )


def _modules_of(model: Any) -> Iterator[tuple[str, Module]]:
    """The modules that a callable is or holds, each with the name that starts the paths of its weights."""
    held: dict[str, Any] = {}
    if isinstance(model, Module):
        yield "", model
    elif inspect.ismethod(model):
        yield from _modules_of(model.__self__)
    elif isinstance(model, functools.partial):
        yield from _modules_of(model.func)
        held = (
            dict(zip(_parameter_names(model.func, len(model.args)), model.args, strict=True)) | model.keywords
        )
    elif hasattr(model, "__wrapped__"):
        yield from _modules_of(model.__wrapped__)
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        held = {**variables.globals, **variables.nonlocals}
    found = [(name, value) for name, value in held.items() if isinstance(value, Module)]
    yield from [("", found[0][1])] if len(found) == 1 else found


def _check_eval_mode(owners: list[tuple[str, Module]]) -> None:
    for name, owner in owners:
        for path, module in modules(owner).items():
            if module.training:
                where = f" at {join(name, path)!r}" if name or path else ""
                raise ExportError(
                    f"{type(module).__name__}{where} is in training mode. Export nn.eval_mode(model) instead."
                )


def _parameter_names(fn: Any, count: int) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    return names + ["input" if count == 1 else f"input_{i}" for i in range(len(names), count)]


def _output_name(keys: Any) -> str:
    """A dict's key or a field's name stands alone, and a position is that of an `output`."""
    name = dotted(keys)
    return name if name and not name[0].isdigit() else join("output", name)


def _as_example(name: str, leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
        dtype = jax.typeof(leaf).dtype
        if is_real(dtype):
            return np.asarray(leaf, dtype)
    raise ExportError(
        f"The input {name!r} is {getattr(leaf, 'dtype', type(leaf).__name__)}, but inputs must be arrays of real "
        "numbers or bools. Fix other arguments with functools.partial."
    )


def _specs(examples: tuple[Any, ...], shapes: Any, constraints: Sequence[str]) -> list[Any]:
    if isinstance(constraints, str):
        raise ExportError(f"`constraints` takes a list: write [{constraints!r}].")
    if not (shapes is None or isinstance(shapes, str)):
        if not isinstance(shapes, list | tuple) or len(shapes) != len(examples):
            raise ExportError(
                f"`shapes` needs one entry for each of the {len(examples)} example inputs, but is {shapes!r}."
            )
        shapes = tuple(shapes)
    try:
        specs = jax.tree.leaves(jax.export.symbolic_args_specs(examples, shapes, constraints=constraints))
        if [spec.ndim for spec in specs] != [x.ndim for x in jax.tree.leaves(examples)]:
            raise ValueError("the numbers of axes differ. Write '_' for a fixed axis, or '...' for the rest.")
        return specs
    except (ValueError, IndexError, AssertionError) as error:
        found = jax.tree.map(np.shape, list(examples))
        raise ExportError(f"shapes={shapes!r} does not fit inputs of shapes {found}: {error}") from None


def _check_sizes(
    names: list[str],
    examples: list[np.ndarray],
    specs: list[Any],
    sizes: dict[str, int],
    constraints: Sequence[str],
) -> None:
    for name, example, spec in zip(names, examples, specs, strict=True):
        expected = tuple(evaluate(size, sizes) for size in spec.shape)
        if expected != example.shape or (not is_static(*spec.shape) and min(sizes.values()) < 1):
            raise ExportError(
                f"The input {name!r} has shape {example.shape}, which does not fit {spec.shape} with {sizes}. "
                "Axes of one name need one size, of at least 1."
            )
    for constraint in constraints:
        try:
            holds = evaluate(constraint, sizes)
        except KeyError as name:
            raise ExportError(
                f"The constraint {constraint!r} names {name}, which is no free axis in `shapes`."
            ) from None
        if not holds:
            raise ExportError(f"The example inputs, with {sizes}, break the constraint {constraint!r}.")
