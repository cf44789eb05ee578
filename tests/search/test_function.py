"""`search_architectures`, as Python users call it."""

import pytest

import pangusim


def test_a_cancelled_search_opens_and_resumes_to_the_commands_result(finished, tiny, tmp_path):
    calls = []

    def cancel_at_five(done, total):
        calls.append((done, total))
        if done == 5:
            raise pangusim.Cancelled

    with pytest.raises(pangusim.Cancelled):
        pangusim.search_architectures(tiny, tmp_path, trials=finished.trials, jobs=1, progress=cancel_at_five)
    assert calls == [(done, finished.trials) for done in range(1, 6)]
    saved = pangusim.open_search(tmp_path).to_frame()
    assert list(saved["loss_gap"]) == pytest.approx([float(row["loss_gap"]) for row in finished.outcome.trials[:5]])

    result = pangusim.search_architectures(tiny, tmp_path, trials=finished.trials, jobs=1)
    assert result.to_dict() == finished.json | {"reused": 5}
    assert list(result.to_frame()) == list(saved) == list(finished.outcome.trials[0])
    assert repr(result).endswith(f"is the best of {finished.trials}>")
    assert "Train the model" in result.write_report(tmp_path / "again.html")[0].read_text(encoding="utf-8")


def test_bad_arguments_are_named_as_arguments(tiny, tmp_path):
    with pytest.raises(pangusim.InputError) as failure:
        pangusim.search_architectures(tiny, tmp_path / "out", sampler="nsga", trials=0, seed=-1, jobs=0)
    assert [problem.key for problem in failure.value.problems] == ["sampler", "trials", "seed", "jobs"]
    assert not (tmp_path / "out").exists()
