"""The code that differs between architectures. Other modules query a model's family instead of its type."""

from pixelvl.models.families.base import Family
from pixelvl.models.families.gemma3 import Gemma3
from pixelvl.models.families.gemma4 import Gemma4, Gemma4Unified
from pixelvl.models.families.generic import GenericFamily
from pixelvl.models.families.haplovl import HaploVL
from pixelvl.models.families.internvl import InternVL
from pixelvl.models.families.llava import Llava
from pixelvl.models.families.llava_onevision import LlavaOnevision
from pixelvl.models.families.qwen3_5 import Qwen4, Qwen35
from pixelvl.models.families.qwen_vl import QwenVL
from pixelvl.models.families.smolvlm import SmolVLM
from pixelvl.models.families.uvu import UVU
from pixelvl.models.protocols import ModelConfig, Processor

FAMILIES = (
    UVU(),
    HaploVL(),
    SmolVLM(),
    QwenVL(),
    Qwen35(),
    Qwen4(),
    Gemma3(),
    Gemma4(),
    Gemma4Unified(),
    Llava(),
    LlavaOnevision(),
    InternVL(),
)


def get_model_family(config: ModelConfig) -> Family:
    """Return the family of a model with `config`, or a `GenericFamily` if no known one matches."""
    return next((family for family in FAMILIES if family.matches_config(config)), None) or GenericFamily(config)


def get_processor_family(processor: Processor) -> Family:
    """Return a family with this processor class. Use it only for methods that do not depend on the model."""
    class_names = {cls.__name__ for cls in type(processor).__mro__}
    matches = (family for family in FAMILIES if class_names.intersection(family.processor_classes))
    return next(matches, None) or GenericFamily()
