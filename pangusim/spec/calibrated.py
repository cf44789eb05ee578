"""What a calibrated hardware profile remembers of the runs that it was fitted to."""

from pangusim.spec.fields import Factor, NonNegative, Spec


class CalibratedRun(Spec):
    """One run that a profile was fitted to. `calibrate` writes it, and the ranges of estimates follow from it."""

    job: dict[str, Factor]
    """The sizes of the run's model, cluster and plan, by name, from which its distance to another job is measured."""
    half_width: NonNegative
    """Half the width of the 80% range of this job's own step time, as a logarithm."""
    unexplained: NonNegative = 0.0
    """The logarithm of the change in speed whose cause the measurements left open. Other jobs may not share it."""
