"""The quickstart's final report."""

import os
import shlex
import shutil
import sysconfig
from typing import Any

from pixelvl.quickstart.job import QuickstartConfig


def format_summary(results: dict[str, Any], out: str) -> str:
    """Format the `results` of `run_quickstart`, and the equivalent commands for the user's own data."""
    # `make quickstart` does not activate its environment, so the bare name may not be found.
    script = os.path.join(sysconfig.get_path("scripts"), "pixelvl")
    shortest_path = min(script, os.path.relpath(script), key=len)
    command = "pixelvl" if shutil.which("pixelvl") else shlex.quote(shortest_path)
    minutes, seconds = divmod(results["seconds"], 60)
    return f"""
Predicting the next patch, on photographs not trained on (lower is better)
  code frequencies {results["frequency_loss"]:5.2f} nats
  pre-trained      {results["image_loss"]:5.2f} nats

Finding the red dot, {results["questions"]} questions on photographs not trained on (chance: {results["chance"]:.0%})
  source model     {results["accuracy_source"]:4.0%}
  accuracy before  {results["accuracy_before"]:4.0%}  (pre-trained)
  accuracy after   {results["accuracy_after"]:4.0%}  (with the LoRA adapter)

About the photograph "{results["photograph"]}": {results["question"]}
  {results["answer"]}

Done in {minutes} min {seconds} s. In {out}:
  checkpoint/  adapter/  codebook/  reconstruction.png  results.json  data/

The same on your own data (rows as in {os.path.join(out, "data", "marks.jsonl")}):
  {command} init uvu --from-vlm {QuickstartConfig.vlm} --out my/uvu
  {command} train uvu-pretrain --model my/uvu --data my_photos --output_dir my/checkpoint
  {command} train lora --model my/checkpoint --data my_task.jsonl --output_dir my/adapter
  {command} reconstruct my/checkpoint my_photo.jpg --out my/reconstruction.png
`init` keeps the source's 13 to 17 views of an image. On a CPU, add --no-image-splitting for one."""
