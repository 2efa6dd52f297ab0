"""`pixelvl train`. Its flags come from the trainer's configuration, so they are parsed only once it is chosen."""

import argparse
import json
import sys
from typing import Any

from pixelvl.cli.options import add_base_options, add_image_options, add_output_option, add_thinking_option

_USAGE = "pixelvl train RECIPE --model MODEL --data SOURCE --out DIR [options]"
_HELP = f"""usage: {_USAGE}

RECIPE is lora, sft, dpo, grpo, uvu-pretrain, haplovl-distill, haplovl-align
or a file. Options override its YAML. The same command resumes a stopped run.

  --model MODEL             a model or an adapter: a folder or a Hub id
  --data SOURCE ...         files, directories or Hub datasets; --split NAME
  --eval_data SOURCE        held-out rows; or --eval_fraction 0.05 of the data
  --columns ROLE=NAME ...   such as image=photo question=query answer=label
  --prompt TEXT             the question, or a line to add to each row's own
  --task NAME               text, classification, extraction or detection
  --schema FILE, --metric_for_best_model NAME, --early_stopping_patience N
  --output_dir, --out DIR   a new folder
  --num_train_epochs N, --max_steps N, --learning_rate RATE, --bf16 BOOL
  --per_device_train_batch_size N, --gradient_accumulation_steps N
  --train_parts PART ...    trained in full: language_model, projector, ...
  --lora_parts PART ...     trained with LoRA; also --lora_r N, --load_in_4bit
  --[no-]thinking           default: on if the rows have reasoning
  --reward FILE.py:FUNCTION for grpo; default: the task's score
  --codebook DIR            for uvu-pretrain; default: the model's, or a new fit
  --[no-]image-splitting    tile images; also --max-tiles N, --no-upscaling
  --base MODEL              an adapter's base model, if it has moved
  --dry-run                 print parameters, steps and estimated memory
  --help-all                every option of RECIPE, with those of TRL's config"""


def add_parser(commands: Any) -> None:
    commands.add_parser("train", help="pre-train, fine-tune or LoRA-tune a model", add_help=False).set_defaults(run=run)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    if "-h" in argv or "--help" in argv:
        print(_HELP)
        sys.exit(0)

    from pixelvl.training.options.methods import get_config_class
    from pixelvl.training.options.recipes import OptionParser

    # The flags of DPO and GRPO are known only if the recipe comes first.
    config_class = get_config_class(argv[0] if argv and not argv[0].startswith("-") else "sft")
    parser = OptionParser(config_class, prog="pixelvl train", usage=_USAGE, add_help=False, conflict_handler="resolve")
    parser.add_argument("--help-all", action="help")
    parser.add_argument("recipe", metavar="RECIPE")
    parser.add_argument("--model", metavar="MODEL", help="a model or an adapter")
    parser.add_argument("--data", nargs="+", action="extend", metavar="SOURCE", help="files, folders or Hub datasets")
    parser.add_argument("--eval_data", "--eval-data", metavar="SOURCE", help="held-out rows")
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="print parameters, steps and memory")
    add_thinking_option(parser, "on if the rows have reasoning")
    add_image_options(parser)
    add_output_option(parser, dest="output_dir")
    add_base_options(parser)
    return parser.parse_args(argv, argparse.Namespace(run=run))


def run(args: argparse.Namespace) -> str:
    from pixelvl.training import train

    metrics = train(**{name: value for name, value in vars(args).items() if name != "run"})
    return json.dumps({"output_dir": args.output_dir, **metrics}, indent=2, ensure_ascii=False)
