"""Pages that are one file, open offline and run no script. Users' text stays text in them."""

import functools
import re
from pathlib import Path
from typing import Any

import jinja2

from onchip.core.text import duration, percent

# Control characters, the lone surrogates of undecodable file names, and marks that would reverse
# the text around them. Not `notes.printable`: Persian and Indic names need their joiners.
UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def render(template: str, **values: Any) -> str:
    """Fill a file of `templates/`. A page extends base.html, with the blocks `title` and `body`."""
    page = _environment().get_template(template).render(values)
    return UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], page)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, percent=percent, thousands="{:,.0f}".format)
    return environment
