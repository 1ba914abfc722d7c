"""What every page shares: its frame, its style, its libraries, and the way its data reaches its script."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps

from ...workers.schema import serial
from .. import wording

_HERE = Path(__file__).parent
_LIBRARIES = ("d3-7.9.2.min.js", "plot-0.6.19.min.js")


def filled(template: str, scripts: tuple[str, ...], data: dict[str, Any], **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(
        wording=wording,
        data=htmlsafe_json_dumps(data, serial.dumps, separators=(",", ":")),
        style=_read("templates", "report.css"),
        licences=_read("vendor", "d3-LICENSE.txt", "plot-LICENSE.txt"),
        libraries=_read("vendor", *_LIBRARIES),
        script=_read("templates", "elements.js", "charts.js", *scripts),
        **values,
    )


def _read(folder: str, *names: str) -> str:
    return "\n".join((_HERE / folder / name).read_text(encoding="utf-8") for name in names)
