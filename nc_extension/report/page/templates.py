"""The templates of the pages, which share a style and the stacked bar, and need no other file."""

from base64 import b64encode
from io import BytesIO
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from nc_extension.report.figures.drawing import DPI
from nc_extension.report.runs.intervals import number


def filled(template: str, **values: Any) -> str:
    """Return a template of this folder with these values. Any text among them is escaped."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values, number=number, embedded=_embedded)


def _embedded(png: bytes) -> tuple[str, int]:
    """Return a PNG as an address that holds its data, and its width on the page in CSS pixels."""
    with Image.open(BytesIO(png)) as image:
        width = 96 * image.width // DPI
    return f"data:image/png;base64,{b64encode(png).decode()}", width
