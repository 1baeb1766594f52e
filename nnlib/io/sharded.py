"""Checkpoints that each process writes and reads its own part of, through Orbax."""

import json
import os
import zlib
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from nnlib.core.kinds import is_donated, is_key
from nnlib.io.contents import Contents
from nnlib.io.dtypes import dtype_name, named_dtype, storage
from nnlib.io.matching import match, seen_path
from nnlib.io.placing import check_width
from nnlib.io.tensors import PathLike, check_path

T = TypeVar("T")


def _orbax(path: PathLike) -> tuple[Any, Any]:
    """Orbax, and `path` as it takes one."""
    check_path(path)
    try:
        import orbax.checkpoint as ocp
        from etils import epath
    except ModuleNotFoundError as error:
        raise ImportError("Sharded checkpoints need Orbax: pip install orbax-checkpoint") from error
    return ocp, epath.Path(path).resolve()


def _is_local(x: Any) -> bool:
    """Whether this process alone holds `x`, though there are others."""
    return jax.process_count() > 1 and (not isinstance(x, jax.Array) or x.is_fully_addressable)


def _check_agreement(local: dict[str, Any]) -> None:
    """Only the first process's copy of a local value is written, so the others' must equal it."""
    from jax.experimental import multihost_utils

    digests = np.array([zlib.crc32(np.asarray(x).tobytes()) for x in local.values()], np.uint32)
    everyone = multihost_utils.process_allgather(digests)
    for path, column in zip(local, everyone.T, strict=True):
        if (column != column[0]).any():
            raise ValueError(
                f"Cannot save {path!r}, which differs between processes. Put it on the mesh, or save it apart."
            )


def save_sharded(path: PathLike, tree: Any) -> None:
    """Write a model, an Optimizer or any pytree of them to the new folder `path`, from every process.

    Each process writes only the shards that it holds, so all must call this and see the same folder. The
    keys are the dotted paths of `nn.save`. The folder appears only when it is whole, and is never replaced.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:  # doctest: +SKIP
    ...     nn.save_sharded(f"{folder}/step-7", {"net": nn.Linear(2, 3, key=0), "epoch": 7})
    """
    ocp, folder = _orbax(path)
    contents = Contents(tree)
    for name, x in contents.arrays.items():
        if isinstance(x, jax.ShapeDtypeStruct) or is_donated(x):
            raise ValueError(
                f"Cannot save {name!r}, which is abstract or was donated. Save what the step returned."
            )
    for name, x in contents.values.items():
        if type(x) not in (bool, int, float, str):
            raise TypeError(
                f"Cannot save {name!r}, which is a {type(x).__name__}. Use arrays, numbers and strings."
            )
    if folder.exists():
        raise FileExistsError(
            f"{os.fspath(path)!r} exists, and replacing it could lose both. Use a new folder."
        )
    arrays = {
        name: jax.random.key_data(x) if is_key(x.dtype) else x
        for name, x in contents.arrays.items()
        if x.size
    }
    local = {name: np.asarray(x) for name, x in arrays.items() if _is_local(x)}
    if jax.process_count() > 1 and (local or contents.values):
        _check_agreement(local | contents.values)
    notes = {
        "types": {name: [dtype_name(x.dtype), x.shape] for name, x in contents.arrays.items()},
        "shared": contents.aliases,
        "optimizers": contents.optimizers,
        "values": contents.values,
    }
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(
            folder, args=ocp.args.PyTreeSave(arrays | local), custom_metadata={"nnlib": json.dumps(notes)}
        )


def _sharding(path: str, like: Any) -> Any:
    """Where an array like this one goes, or None for this process's default device."""
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding
    mesh = jax.sharding.get_mesh()
    if isinstance(like, jax.ShapeDtypeStruct) and mesh.auto_axes:
        raise ValueError(
            f"It is unknown where {path!r} goes, since jax.eval_shape hides a placement on Auto axes. "
            "Apply nn.shard to the abstract model, and build the Optimizer from that."
        )
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return sharding if getattr(like, "committed", False) else None
    if mesh.empty:
        raise ValueError(
            f"{path!r} is planned on an abstract mesh. Load it inside `with jax.set_mesh(mesh):`."
        )
    return NamedSharding(mesh, sharding.spec)


def load_sharded(path: PathLike, like: T) -> T:
    """Read what `nn.save_sharded` wrote, on any mesh and number of processes. Every process must call it.

    `like` gives the structure and the placement, and may be abstract. Each process reads only the shards that it
    will hold. Paths, shapes and dtypes must match, but a model can be loaded from an Optimizer's checkpoint.

    >>> state = nn.load_sharded("step-7", {"net": nn.Linear(2, 3, key=1), "epoch": 0})  # doctest: +SKIP
    """
    ocp, folder = _orbax(path)
    wanted = Contents(like, abstract=True)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        text = (checkpointer.metadata(folder).custom_metadata or {}).get("nnlib") if folder.is_dir() else None
        if text is None:
            raise FileNotFoundError(f"{os.fspath(path)!r} is not a folder that nn.save_sharded wrote.")
        notes = json.loads(text)
        model_only = set(notes["optimizers"]) - set(wanted.optimizers)

        def seen(names: Any) -> dict[str, str]:
            return {new: old for old in names if (new := seen_path(old, "", model_only)) is not None}

        names = seen(notes["types"])
        stored = {new: _struct(*notes["types"][old]) for new, old in names.items()}
        aliases = {
            new: seen_path(notes["shared"][old], "", model_only) or ""
            for new, old in seen(notes["shared"]).items()
        }
        sources, skipped = match(stored, aliases, wanted.arrays, wanted.aliases, cast=False)
        skipped.missing.extend(wanted.values.keys() - notes["values"].keys())
        skipped.extra.extend(notes["values"].keys() - wanted.values.keys())
        if skipped:
            raise ValueError(f"{os.fspath(path)!r} does not fit the tree.{skipped.report()}")
        shardings = {name: _sharding(name, x) for name, x in wanted.arrays.items()}
        requests = {}
        for name, x in wanted.arrays.items():
            check_width(name, x)
            if x.size:
                on_host = ocp.RestoreArgs(restore_type=np.ndarray)
                requests[names[sources[name]]] = (
                    ocp.ArrayRestoreArgs(sharding=s) if (s := shardings[name]) else on_host
                )
        args = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), requests, partial_restore=True)
        found = checkpointer.restore(folder, args=args)

    def finished(name: str, like: Any) -> Any:
        dtype, tail = storage(like.dtype) if is_key(like.dtype) else (like.dtype, ())
        x: Any = found[names[sources[name]]] if like.size else np.zeros(like.shape + tail, dtype)
        if not isinstance(x, jax.Array) and not isinstance(like, np.ndarray):
            x = jax.device_put(x, shardings[name])
        return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like.dtype) else x

    return wanted.rebuild({name: finished(name, x) for name, x in wanted.arrays.items()} | notes["values"])


def _struct(dtype: str, shape: list[int]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), named_dtype(dtype))
