"""The training frameworks that a plan can be kept to. A new one is a file here and an entry in FRAMEWORKS.

Every rule was read in the source of NVIDIA/Megatron-LM d98e8a64 with NVIDIA/TransformerEngine d0067d0d, or of
Ascend/MindSpeed-LLM c77308a1 with Ascend/MindSpeed 028de58c and Megatron core_v0.12.1. A rule stands for a check that
stops the job, or for an option that the estimate counts and that no flag would turn on.
"""

from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.frameworks.megatron import MEGATRON
from pangusim.spec.frameworks.mindspeed import MINDSPEED

ANY_FRAMEWORK = "any"
AUTO_FRAMEWORK = "auto"
"""Not an entry: it stands for the hardware's own framework when a plan is chosen, and for any when one is given."""
FRAMEWORKS = {ANY_FRAMEWORK: Framework("any framework"), "megatron": MEGATRON, "mindspeed": MINDSPEED}


def real_frameworks() -> dict[str, Framework]:
    """The frameworks that exist as software, by name."""
    return {name: framework for name, framework in FRAMEWORKS.items() if framework.launches}
