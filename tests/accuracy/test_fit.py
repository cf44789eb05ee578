import numpy as np
import pytest
from support import THIRD_PARTY, needs_third_party

from pangusim.accuracy.constants import FittedConstant, shipped_constants
from pangusim.accuracy.fit import GaussianPrior, LeastSquares
from pangusim.accuracy.observations import Observation
from pangusim.errors import InputError
from pangusim.io.files import shipped
from pangusim.spec.profiles import load_profile
from pangusim.step.ranges import fit_record
from tools.refit.fitting import fit_timings, with_value
from tools.refit.timings import timing_observations

GEMM, VECTOR = FittedConstant("kernels.gemm_efficiency"), FittedConstant("kernels.vector_efficiency")


def readings(*values_by_family):
    profile = load_profile("h100").hardware
    observations = [
        Observation(
            family,
            profile,
            np.array([value]),
            lambda hardware: hardware.kernels.gemm_efficiency,
            0.01,
            family,
        )
        for family, value in values_by_family
    ]
    return LeastSquares({GEMM: GaussianPrior(0.8, 0.3), VECTOR: GaussianPrior(0.7, 0.3)}, observations)


def test_an_outlier_does_not_dominate_and_an_unseen_constant_stays():
    problem = readings(("a", 0.6), ("b", 0.6), ("c", 0.6), ("d", 0.6), ("odd", 0.2))
    values = problem.solve()
    assert values[GEMM] == pytest.approx(0.6, rel=0.01)
    assert values[VECTOR] == pytest.approx(0.7)
    assert problem.determined() == pytest.approx([1, 0], abs=0.01)


def test_leaving_a_family_out_equals_never_having_it():
    both = readings(("a", 0.5), ("a", 0.5), ("b", 0.7))
    both.solve()
    assert next(both.without_each(["a"]))[GEMM] == pytest.approx(readings(("b", 0.7)).solve()[GEMM], rel=1e-3)


def test_a_value_is_stored_in_its_own_section():
    text = (
        "scale_up:\n  efficiency: {value: 0.1, kind: fitted}\n\nscale_out:\n  efficiency: {value: 0.2, kind: fitted}\n"
    )
    assert with_value(text, FittedConstant("scale_out.efficiency"), 0.98765) == text.replace("0.2", "0.988")


def test_storing_a_shipped_value_again_leaves_its_file_as_it_is():
    one_of_each_file = {constant.file: (constant, value) for constant, value in shipped_constants().items()}
    for constant, value in one_of_each_file.values():
        text = (shipped("hardware") / constant.file).read_text(encoding="utf-8")
        assert with_value(text, constant, value) == text


@needs_third_party
def test_the_timings_give_the_recorded_constants():
    found = {constant.name: value for constant, value in fit_timings(timing_observations(THIRD_PARTY)).items()}
    assert found == pytest.approx(fit_record()["from_timings"], rel=0.02)


def test_refit_names_a_missing_table(tmp_path):
    with pytest.raises(InputError, match=r"gemm_a100-sxm-80g\.csv"):
        timing_observations(tmp_path)
