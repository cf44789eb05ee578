"""The training frameworks that a plan can be kept to. A new one is a file here and an entry in FRAMEWORKS.

The rules come from the argument checks of NVIDIA/Megatron-LM d98e8a64, Ascend/MindSpeed 028de58c and
Ascend/MindSpeed-LLM c77308a1; neither was run. Rules marked "recalled" were not checked against that source.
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
