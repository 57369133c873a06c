"""Reports as HTML: a whole page, or a fragment for a notebook."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from . import data, wording
from .curves import curves
from .data import Data
from .heatmap import heat_maps


def _shown(value: object) -> object:
    return "\n".join(map(wording.visible, value.split("\n"))) if type(value) is str else value


TEMPLATES = Environment(
    loader=PackageLoader(__name__.rpartition(".")[0], ""),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(wording=wording, with_status=data.with_status, heat_maps=heat_maps, curves=curves)
TEMPLATES.tests["harmless"] = data.is_harmless


def whole(reports: Sequence[Data], marking: bool = False) -> str:
    return TEMPLATES.get_template("page.html").render(
        reports=data.own(reports), skipped=wording.skipped(reports), marking=marking
    )


def fragment(report: Data) -> str:
    return TEMPLATES.get_template("reports.html").render(reports=[report], skipped="", marking=False)
