"""Writes a report as HTML. The templates escape every value."""

import gzip
import hashlib
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from profiler.units import printable
from profiler.version import __version__
from profiler.views.html.parts import Part, Report

_ASSETS = files(__package__) / "assets"
_SCRIPTS = ("tables.js", "charts.js", "timeline.js", "places.js", "page.js")


class Page(NamedTuple):
    """A rendered report."""

    html: str
    policy: str  # The page repeats this content security policy, for when it is opened as a file.


def render(report: Report) -> Page:
    """Returns one HTML document that holds the report, its styles and its scripts."""
    scripts = _scripts()
    digests = [b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    # Nothing can be fetched, and no script runs but these. Plotly's bundle builds functions.
    policy = (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; script-src "
        + " ".join(["'unsafe-eval'", *(f"'sha256-{digest}'" for digest in digests)])
    )
    template = _environment().get_template("page.html")
    html = template.render(report=report, policy=policy, scripts=scripts, version=__version__)
    return Page(html, policy)


@cache
def _scripts() -> list[Markup]:
    plotly = (files("plotly") / "package_data/plotly.min.js").read_text("utf-8")
    ours = "\n".join((_ASSETS / name).read_text("utf-8") for name in _SCRIPTS)
    return [Markup(plotly), Markup(ours)]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_function"] = lambda value, **_: msgspec.json.encode(
        value
    ).decode()
    environment.filters |= {"kind": lambda part: type(part).__name__, "packed": _packed}
    return environment


def _packed(panels: Sequence[Sequence[Part]]) -> str:
    """Compresses a sweep's panels, which repeat each other and shrink to a twentieth."""
    draw = vars(_environment().get_template("parts.html").module)["parts"]
    drawn = msgspec.json.encode([str(draw(panel)) for panel in panels])
    return b64encode(gzip.compress(drawn, 6, mtime=0)).decode()
