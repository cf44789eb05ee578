"""Short files, in which one character is all that tells the encodings apart."""

import pytest

from pangusim.io.files import read_text


@pytest.mark.parametrize("word", ["5 €", "±5%", "→", "10 µs", "层", "长文本"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_unicode_is_never_taken_for_another_encoding(word, encoding, tmp_path):
    for text in (f"name: {word}\n", f"id,step_time_s\n{word},1.5\n"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file") == text
