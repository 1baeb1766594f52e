"""The `Module` base class: it freezes when constructed, and only a running call can write its buffers."""

import abc
import functools
import inspect
import operator
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp

from nnlib.core import pytree
from nnlib.core.cells import BORN_IN_CALL, NO_CALL, RAW_TRANSFORM, running
from nnlib.core.compare import first_difference
from nnlib.core.graph import check_untied, walk
from nnlib.core.kinds import ARRAY_TYPES, Buffer, Kind, as_array, is_inexact, take_mark
from nnlib.core.layout import (
    STATIC,
    Field,
    Layout,
    Node,
    analyse,
    build,
    from_attributes,
    is_item,
    items,
    join,
)
from nnlib.core.naming import label, path_of
from nnlib.core.readonly import lock
from nnlib.core.text import show_module


def analyse_all(
    cls: type, values: Mapping[str, Any], known: Mapping[str, Any]
) -> dict[str, tuple[Field, Any]]:
    """Analyse attributes. An unmarked array takes the kind that `known` gives for its path."""
    marked: dict[int, tuple[Kind, Any]] = {}

    def classify(path: str, array: Any) -> tuple[Kind, Any]:
        kind = take_mark(array)
        if id(array) in marked:
            return marked[id(array)]
        if kind:
            return marked.setdefault(id(array), (kind, as_array(array)))
        if isinstance(known.get(path), Kind):
            return known[path], as_array(array)
        if is_inexact(array):
            raise TypeError(
                f"{cls.__name__}.{path} is a floating array with no kind. "
                "Wrap it in nn.Param(...) to train it, or in nn.Buffer(...) to keep it as state."
            )
        return Buffer, as_array(array)

    return {name: analyse(cls.__name__, name, value, classify) for name, value in values.items()}


def assemble(cls: type, analysed: Mapping[str, tuple[Field, Any]]) -> Any:
    """A frozen module of class `cls` with these attributes. It runs no user code."""
    layout = Layout.of(cls, (field for field, _ in analysed.values()))
    for field in layout.buffers:
        if hasattr(cls, field.name):  # during a call, the class's value would be read in its place
            raise TypeError(f"The buffer {cls.__name__}.{field.name} hides a class attribute. Rename one.")
    return from_attributes(layout, [analysed[name][1] for name in layout.names])


class _ModuleType(abc.ABCMeta):
    if not TYPE_CHECKING:  # type checkers and editors should see each class's own __init__

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls.__hash__ is None:  # @dataclass takes it away, after the class is made
                cls.__hash__ = object.__hash__
            module = super().__call__(*args, **kwargs)
            if module.__layout__ is None:
                values = {**vars(module), "training": module.training}
                vars(module).update(vars(assemble(cls, analyse_all(cls, values, {}))))
                check_untied(walk(module), cls.__name__)
                if running.depth:
                    running.born[id(module)] = module
            return module

        @property
        def __signature__(cls) -> inspect.Signature:
            signature = inspect.signature(cls.__init__)
            return signature.replace(parameters=list(signature.parameters.values())[1:])


class Module(Node, metaclass=_ModuleType):
    """The base of every model and layer: an immutable pytree whose leaves are bare arrays.

    Write an ordinary `__init__`. Mark floating arrays with `nn.Param` or `nn.Buffer`. Submodules and
    containers need no wrapper, and everything else is static. The module freezes when its constructor
    returns. `training` is True until `nn.eval_mode` switches it.

    >>> class Scale(nn.Module):
    ...     def __init__(self, features):
    ...         self.weight = nn.Param(jnp.ones(features))
    ...     def __call__(self, x):
    ...         return x * self.weight
    >>> Scale(3)
    Scale(weight=Param float32[3])
    """

    training: bool = True

    # IPython's autoreload copies a new class's attributes to the old one, then sets `__class__` on the old
    # instances, which would part them from their treedefs. So they keep their type, and only pass for the new.
    __class__ = property(operator.attrgetter("__newest__.cls"), lambda self, cls: None)  # type: ignore[assignment]
    __newest__: ClassVar[types.SimpleNamespace]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in (
            name for name, value in vars(cls).items() if isinstance(value, functools.cached_property)
        ):
            raise TypeError(
                f"{cls.__name__}.{name} is a cached_property, which would go stale or leak a tracer. Use property."
            )
        cls.__newest__ = types.SimpleNamespace(cls=cls)
        pytree.register(cls)

    def __repr__(self) -> str:
        return show_module(self)

    def __reduce__(self) -> Any:
        pairs = zip(self.__layout__.slots, items(self), strict=True)
        return _unpickle, (self.__layout__, [None if slot.role == STATIC else item for slot, item in pairs])

    def __delattr__(self, name: str) -> None:
        if self.__layout__ is not None:
            _refuse_edit(self, name)
        super().__delattr__(name)

    if not TYPE_CHECKING:  # so that type checkers still report misspelt attributes

        def __setattr__(self, name: str, value: Any) -> None:
            if self.__layout__ is None or name == "__orig_class__":  # typing sets this one on generics
                super().__setattr__(name, value)
            else:
                write_buffer(self, name, value)

        def __getattr__(self, name: str) -> Any:
            if self.__cells__ and name in self.__cells__:
                return self.__cells__[name].get()
            return super().__getattribute__(name)  # raises the real error, even from inside a property


Module.__newest__ = types.SimpleNamespace(cls=Module)
pytree.register(Module)


def _unpickle(layout: Layout, values: list[Any]) -> Module:
    pairs = zip(layout.slots, values, strict=True)
    return build(layout, [slot.value if slot.role == STATIC else item for slot, item in pairs])


def _refuse_edit(module: Node, name: str) -> NoReturn:
    raise AttributeError(
        f"Cannot change {name!r} of {label(module)}: a module is frozen once constructed, and a call may "
        "rewrite only an attribute that holds nothing but nn.Buffer arrays. Get a new model with "
        + (
            "nn.eval_mode or nn.train_mode."
            if name == "training"
            else f"nn.replace(model, {{{join(path_of(module), name)!r}: value}})."
        )
    )


def write_buffer(module: Node, name: str, value: Any) -> None:
    """Rewrite a buffer, or raise if the write would be lost."""
    field = next((f for f in module.__layout__.buffers if f.name == name), None)
    if field is None:
        _refuse_edit(module, name)
    cell = (module.__cells__ or {}).get(name)
    if cell is None or not cell.is_writable():
        if not running.depth:
            why = NO_CALL
        elif id(module) in running.born:
            why = BORN_IN_CALL
        elif cell is not None and cell.trace is not None:
            why = RAW_TRANSFORM
        else:
            why = (
                "but it is not part of the model given to nn.apply: it is closed over, an edited copy, or an "
                "argument of a raw JAX transform. Give it an nn.apply of its own, switch it with nn.eval_mode, "
                "or use nn.scan, nn.vmap, nn.grad and their like."
            )
        raise RuntimeError(f"{label(module)} writes its buffer {name!r} {why}")
    cell.write(_conform(module, field, cell.value, value))


def _conform(module: Node, field: Field, old: Any, new: Any) -> Any:
    """`new` as arrays that can stand in for `old`."""

    def convert(slot: Any, before: Any, x: Any) -> Any:
        if slot.role == STATIC or not isinstance(x, (*ARRAY_TYPES, int, float, complex, jnp.generic)):
            return x
        take_mark(x)
        is_weak = isinstance(x, int | float | complex) or getattr(x, "weak_type", False)
        return as_array(jnp.asarray(x, jnp.result_type(before, x)) if is_weak else x)

    new = lock(new, is_item)
    if isinstance(new, dict) and isinstance(old, dict) and new.keys() == old.keys():
        new = type(old)((key, new[key]) for key in old)  # JAX's functions return dicts sorted
    if jax.tree.structure(new, is_leaf=is_item) == jax.tree.structure(old, is_leaf=is_item):
        new = field.combine(map(convert, field.slots, field.split(old), field.split(new)))
    if difference := first_difference({field.name: old}, {field.name: new}):
        raise TypeError(
            f"{label(module)} writes a buffer whose old and new values differ: {difference}. "
            "Keep its shape and dtype, for example with .astype."
        )
    return new
