"""Export a function, then run the file without any of the exporter's own checking."""

import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime

from nnlib.onnx import export


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Exported:
    def __init__(self, fn, *examples, **options):
        self.fn = fn
        with tempfile.TemporaryDirectory() as folder:
            self.report = export(fn, Path(folder, "model.onnx"), *examples, verify=False, **options)
            self.proto = onnx.load(self.report.path)
        onnx.checker.check_model(self.proto, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(self.proto.SerializeToString(), settings)
        self.reference = jax.jit(fn)
        self.examples = examples

    @property
    def operators(self) -> Counter:
        return self.report.operators

    @property
    def initialisers(self):
        return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in self.proto.graph.initializer}

    def __call__(self, *inputs):
        feed = zip(self.report.inputs, jax.tree.leaves(inputs), strict=True)
        return self.session.run(None, {name: np.asarray(x) for name, x in feed})

    def check(self, *inputs, rtol=1e-4, atol=1e-5):
        """Compare with JAX on `inputs`, or on the examples."""
        inputs = inputs or self.examples
        expected = jax.tree.leaves(self.reference(*inputs))
        for name, ours, theirs in zip(self.report.outputs, self(*inputs), expected, strict=True):
            if ours.dtype.kind == "f":
                np.testing.assert_allclose(ours, np.asarray(theirs), rtol, atol, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(ours, np.asarray(theirs), err_msg=name, strict=True)
        return self
