"""The version that every stored file carries."""

from .errors import NewerFormat

FORMAT = 3
"""The only format that is written. Format 1 had one label an image, and 2 added the other tasks."""


def refuse_newer(stored: int, where: object) -> None:
    """Raise `NewerFormat` if the file called `where` has a `stored` format after today's."""
    if stored > FORMAT:
        raise NewerFormat(
            f"{where} has format {stored}; this onchip reads up to {FORMAT}.", "Upgrade onchip."
        )
