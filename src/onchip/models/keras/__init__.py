"""Keras models as checked graphs of layers. Keras itself never opens a user's file.

`source` opens a model: `files` reads it, `parse` makes a `graph` of it, `weights` names its arrays,
and `convert` makes a model card, with what `assume` supplies. `network` runs the graph.
"""

KERAS = "keras"
"""The architecture of a model whose card holds a `Graph`."""


def is_keras_model(model: object) -> bool:
    """Whether this is a Keras model, found without importing Keras."""
    return any(
        kind.__name__ == "Model" and kind.__module__.partition(".")[0] in ("keras", "tf_keras")
        for kind in type(model).__mro__
    )
