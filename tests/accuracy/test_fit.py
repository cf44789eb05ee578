import numpy as np
import pytest
from support import THIRD_PARTY, needs_third_party

from pangusim.accuracy.evidence import Evidence
from pangusim.accuracy.fit import Belief, Problem
from pangusim.accuracy.knobs import Knob
from pangusim.accuracy.refit import fit_timings, with_value
from pangusim.accuracy.timings import timing_evidence
from pangusim.spec.profiles import load_profile
from pangusim.step.ranges import fit_record

GEMM, VECTOR = Knob("kernels.gemm_efficiency"), Knob("kernels.vector_efficiency")


def readings(*values_by_family):
    profile = load_profile("h100").hardware
    evidence = [
        Evidence(
            family,
            profile,
            np.array([value]),
            lambda hardware: hardware.kernels.gemm_efficiency,
            0.01,
            family,
        )
        for family, value in values_by_family
    ]
    return Problem({GEMM: Belief(0.8, 0.3), VECTOR: Belief(0.7, 0.3)}, evidence)


def test_an_outlier_does_not_dominate_and_an_unseen_constant_stays():
    problem = readings(("a", 0.6), ("b", 0.6), ("c", 0.6), ("d", 0.6), ("odd", 0.2))
    values = problem.solve()
    assert values[GEMM] == pytest.approx(0.6, rel=0.01)
    assert values[VECTOR] == pytest.approx(0.7)
    assert problem.determined() == pytest.approx([1, 0], abs=0.01)


def test_leaving_a_family_out_equals_never_having_it():
    both = readings(("a", 0.5), ("a", 0.5), ("b", 0.7))
    both.solve()
    assert both.without("a")[GEMM] == pytest.approx(readings(("b", 0.7)).solve()[GEMM], rel=1e-3)


def test_a_value_is_stored_in_its_own_section():
    text = (
        "scale_up:\n  efficiency: {value: 0.1, kind: fitted}\n\nscale_out:\n  efficiency: {value: 0.2, kind: fitted}\n"
    )
    assert with_value(text, Knob("scale_out.efficiency"), 0.98765) == text.replace("0.2", "0.988")


@needs_third_party
def test_the_timings_give_the_recorded_constants():
    found = {knob.name: value for knob, value in fit_timings(timing_evidence(THIRD_PARTY)).items()}
    assert found == pytest.approx(fit_record()["from_timings"], rel=0.02)


def test_refit_names_a_missing_table(cli, tmp_path):
    result = cli("refit", "--timings", tmp_path)
    assert result.status == 2
    assert "gemm_a100-sxm-80g.csv" in result.err
