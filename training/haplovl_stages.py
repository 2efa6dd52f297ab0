"""HaploVL's three stages: python training/haplovl_stages.py VIT LLM CAPTIONS INSTRUCTIONS OUT"""

import sys
from pathlib import Path

from pixelvl.building import make_haplovl
from pixelvl.training import train

if __name__ == "__main__":
    vit, llm, captions, instructions, output_directory = sys.argv[1:]
    make_haplovl(model := Path(output_directory, "start"), vision=vit, llm=llm)
    for recipe, data in (("haplovl-distill", captions), ("haplovl-align", captions), ("sft", instructions)):
        print(train(recipe, model=model, data=data, output_dir=Path(output_directory, recipe)))
        model = Path(output_directory, recipe)
