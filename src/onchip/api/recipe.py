"""`onchip.recipe`."""

from onchip.recipes import load
from onchip.results import RecipeResult


def recipe(name: str | None = None) -> RecipeResult:
    """List the built-in recipes.

    Args:
        name: Only this one, which may also be a TOML file.

    Returns:
        `recipes`, a list of dicts with `name`, `summary` and the `toml` text.
    """
    return {
        "recipes": [
            {"name": one, "summary": load.load(one).summary, "toml": load.read(one)}
            for one in (load.names() if name is None else [name])
        ]
    }
