"""A perception task whose answers come from a rule: which quadrant of a crop contains the mark?"""

import re

import numpy as np
from PIL import Image, ImageDraw

QUADRANTS = ("top left", "top right", "bottom left", "bottom right")
QUESTION = "Where is the red dot? Answer top left, top right, bottom left or bottom right."
_RADIUS = 0.07  # as a fraction of the crop's width


def add_mark(crop: Image.Image, quadrant: str, rng: np.random.Generator) -> Image.Image:
    """Return a copy of `crop` with a red dot at a random position entirely inside `quadrant`."""
    row, column = divmod(QUADRANTS.index(quadrant), 2)
    x, y = np.abs(np.array([column, row]) - rng.uniform(0.1, 0.3, size=2)) * crop.size
    marked = crop.copy()
    ImageDraw.Draw(marked).circle((x, y), _RADIUS * crop.width, fill="red", outline="white", width=3)
    return marked


def format_answer(quadrant: str) -> str:
    return f"{quadrant.capitalize()}."


def parse_quadrant(answer: str) -> str | None:
    """Return the quadrant that `answer` names in any wording, or None if it names none or several."""
    words = set(re.findall(r"[a-z]+", answer.lower().replace("upper", "top").replace("lower", "bottom")))
    matches = [quadrant for quadrant in QUADRANTS if words.issuperset(quadrant.split())]
    return matches[0] if len(matches) == 1 else None
