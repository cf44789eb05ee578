import shutil

import pytest
from support import DATA


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with a copy of the awkward files."""
    shutil.copytree(DATA / "awkward", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
