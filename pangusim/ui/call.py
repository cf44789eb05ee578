"""What a task is given, and how it renders its answer."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from jinja2 import Environment
from pydantic import BaseModel, Field

from pangusim.progress import Progress, no_progress
from pangusim.report.render.html import environment
from pangusim.ui.files import Files
from pangusim.ui.values import Values

MAX_PINS = 6
MAX_SWEEP_VALUES = 40

Answer = dict[str, Any]
"""A task's reply as JSON data. Its `html` maps the ids of the page's elements to their new content."""


class Request(BaseModel):
    """The body of a request. Each task reads the keys that it needs."""

    values: Values = {}
    locked: list[str] = []
    """The plan keys that no search or suggestion may change."""
    pins: Annotated[list[Values], Field(max_length=MAX_PINS)] = []
    """The scenarios to compare with `values`."""
    options: dict[str, str] = {}
    """The task's own settings, such as the key to sweep."""


@dataclass(frozen=True)
class Call:
    """One request, with the files that it may use and the callback through which it is cancelled."""

    request: Request
    files: Files
    progress: Progress = no_progress

    def option(self, name: str) -> str:
        """The text of one of the request's options, or an empty string."""
        return self.request.options.get(name, "").strip()


@cache
def _templates() -> Environment:
    return environment("pangusim.ui")


def render(template: str, **context: object) -> str:
    """One of the page's templates, or of the reports', filled in."""
    return _templates().get_template(template).render(context)
