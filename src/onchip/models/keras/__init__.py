"""Keras models as checked graphs of layers. Keras itself never opens a user's file.

In: `files` -> `parse` (with `allowed`) -> `weights` -> `adopt` (with `assume`) -> `network`.
Out: `describe` -> `write`.
"""

KERAS = "keras"
"""The architecture of a model whose card holds a `Graph`."""


def is_keras_model(model: object) -> bool:
    """Whether this is a Keras model, told without importing Keras."""
    return any(
        kind.__name__ == "Model" and kind.__module__.partition(".")[0] in ("keras", "tf_keras")
        for kind in type(model).__mro__
    )
