"""What the page can ask for, and how a worker answers it."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from pangusim.errors import Cancelled, Infeasible, InputError, Problem
from pangusim.ui.call import Answer, Call

LIVE_LIMIT_S = 30.0
BACKGROUND_LIMIT_S = 3600.0


@dataclass(frozen=True)
class Task:
    """One kind of request."""

    function: str
    """The function from a `Call` to its answer, as `module:name` within this package."""
    is_live: bool = False
    """Whether it follows the user's typing. Such tasks have workers of their own, so no search holds them up."""
    reads_search: bool = False
    """Whether it reads the search folder. It takes no scenario from the page, so it can be given no other path."""

    @property
    def limit_s(self) -> float:
        """The time after which it is stopped."""
        return LIVE_LIMIT_S if self.is_live else BACKGROUND_LIMIT_S


TASKS = {
    "estimate": Task("live:estimate", is_live=True),
    "published": Task("opening:published", is_live=True),
    "front": Task("front:front", is_live=True, reads_search=True),
    "trial": Task("front:trial", is_live=True, reads_search=True),
    "compare": Task("comparing:compare"),
    "sweep": Task("comparing:sweep"),
    "suggestions": Task("planning:suggestions"),
    "best-plan": Task("planning:best_plan"),
    "download": Task("downloads:download"),
}
UPLOAD = Task("opening:upload")
"""Not in TASKS, because only the server may name the folder that it opens."""


def refusal(*problems: Problem) -> Answer:
    """The answer that has only problems."""
    return {"problems": [problem.to_dict() for problem in problems]}


def _for_the_page(data: Any, call: Call) -> Any:
    """An answer without the server's folders, and with the page's words for the planner's `replan` argument."""
    if isinstance(data, dict):
        return {key: value if key == "timeline" else _for_the_page(value, call) for key, value in data.items()}
    if isinstance(data, list):
        return [_for_the_page(item, call) for item in data]
    if isinstance(data, str):
        return call.files.without_folders(data).replace("`replan=all`", "no key locked")
    return data


def answer(task: Task, call: Call) -> Answer:
    """Run a task. Whatever goes wrong comes back under `problems`, so that the worker lives on."""
    try:
        with nullcontext() if task.reads_search else call.files.confined():
            found = resolve_name(f"pangusim.ui.{task.function}")(call)
    except InputError as error:
        found = refusal(*error.problems)
    except Infeasible as error:
        found = refusal(Problem(error.reason))
    except Cancelled:
        found = {}
    except Exception:
        logging.getLogger("pangusim").exception("%s failed", task.function)
        found = refusal(Problem("pangusim failed on this input", "the terminal has the details to report"))
    return dict(_for_the_page(found, call))
