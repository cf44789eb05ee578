"""The only files that the page can use: those that were uploaded, and those that the command line led to."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from pangusim.io.access import no_local_files

UPLOAD_NAME_BYTES = 6
_UPLOAD = re.compile(rf"[0-9a-f]{{{2 * UPLOAD_NAME_BYTES}}}/[^/\\\0]+")


@dataclass(frozen=True)
class Files:
    """Turns the names by which the page knows files into paths, and back. A name is never a path on the server."""

    uploads: Path
    """A temporary folder, with a randomly named folder in it for each upload."""
    named: Mapping[str, Path] = field(default_factory=dict)
    """The profile and the loads that the scenario on the command line uses, by the page's name for each."""
    inherited: tuple[Path, ...] = ()
    """The profiles that the named one extends."""
    search: Path | None = None
    """The search folder on the command line."""

    def path(self, name: str) -> Path | None:
        """The file that the page knows by this name, or None if there is none."""
        if _UPLOAD.fullmatch(name) and os.path.isfile(self.uploads / name):
            return self.uploads / name
        return self.named.get(name)

    def name(self, path: str) -> str:
        """The page's name for a file. That of a shipped profile stays as it is."""
        file = Path(path)
        return file.relative_to(self.uploads).as_posix() if file.is_relative_to(self.uploads) else file.name

    def without_folders(self, text: str) -> str:
        """`text` with each upload under the name that its user gave it."""
        return re.sub(rf"{re.escape(str(self.uploads))}[/\\]\w+[/\\]", "", text)

    def confined(self) -> AbstractContextManager[None]:
        """A block in which nothing else can be read."""
        return no_local_files(self.uploads, *self.named.values(), *self.inherited)
