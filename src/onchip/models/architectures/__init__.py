"""The built-in architectures. `models.registry` names them."""
