"""The exporter's one exception."""


class ExportError(ValueError):
    """A model cannot be exported, or its export disagrees with JAX. No file was written or changed.

    A handler raises it to decline an equation, and its message joins the report of all that is unsupported.

    ```pycon
    >>> from nnlib.onnx import export
    >>> export(lambda x: None, "nothing.onnx", jnp.ones(3))
    Traceback (most recent call last):
    nnlib.onnx.errors.ExportError: The model returned no arrays, so there is nothing to export.

    ```
    """
