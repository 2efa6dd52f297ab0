"""Scorers, as `evaluate` metrics that need no network. `evaluate.load` also accepts each scorer's file path."""

from pixelvl.evaluation.scorers.base import Scorer
from pixelvl.evaluation.scorers.box_accuracy import BoxAccuracy
from pixelvl.evaluation.scorers.caption_chrf import CaptionChrf
from pixelvl.evaluation.scorers.exact_answer import ExactAnswer
from pixelvl.evaluation.scorers.multiple_choice import MultipleChoice
from pixelvl.evaluation.scorers.official.anls import Anls
from pixelvl.evaluation.scorers.official.chartqa import ChartQA
from pixelvl.evaluation.scorers.official.pope import Pope
from pixelvl.evaluation.scorers.official.vqav2 import VqaV2
from pixelvl.evaluation.scorers.relaxed_number import RelaxedNumber
from pixelvl.evaluation.scorers.vqa_accuracy import VqaAccuracy
from pixelvl.evaluation.scorers.yes_no import YesNo

# The order matters: by default, a source gets the first scorer that applies to it.
SCORERS: dict[str, type[Scorer]] = {
    "boxes": BoxAccuracy,
    "multiple_choice": MultipleChoice,
    "caption": CaptionChrf,
    "vqa": VqaAccuracy,
    "yes_no": YesNo,
    "relaxed": RelaxedNumber,
    "exact": ExactAnswer,
    "chartqa": ChartQA,
    "vqav2": VqaV2,
    "pope": Pope,
    "anls": Anls,
}
