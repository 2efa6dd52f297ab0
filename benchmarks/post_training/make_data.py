"""Write the rows of the DPO and GRPO benchmarks: python make_data.py SUGARCREPE_PAIRS OUTPUT_DIRECTORY

SUGARCREPE_PAIRS is a JSONL file whose rows have `image`, `caption` and `negative_caption`. No image is in both a
`train` file and a `test` file.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

CAPTION_PROMPT = "Describe the image in one sentence."
ROWS_PER_SPLIT = 64
MAX_ROWS_PER_IMAGE = 6


def build_preference_row(pair: dict) -> dict:
    """Prefer the true caption to the false one."""
    captions = {"chosen": pair["caption"].strip(), "rejected": pair["negative_caption"].strip()}
    return {"image": pair["image"], "prompt": CAPTION_PROMPT, **captions}


def build_choice_row(pair: dict, index: int) -> dict:
    """Ask which caption is true. The answer alternates between A and B."""
    first, second = pair["caption"].strip(), pair["negative_caption"].strip()
    if index % 2:
        first, second = second, first
    question = f"Which caption matches the image?\nA. {first}\nB. {second}\nAnswer with the letter."
    return {"image": pair["image"], "question": question, "answer": "AB"[index % 2]}


def write_rows(file: Path, rows: list[dict]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(pairs_file: Path, output_directory: Path) -> None:
    pairs = [json.loads(line) for line in pairs_file.read_text().splitlines()]
    random.Random(0).shuffle(pairs)
    pairs_by_image = defaultdict(list)
    for pair in pairs:
        image = str((pairs_file.parent / pair["image"]).resolve())
        pairs_by_image[image].append(pair | {"image": image})
    groups = list(pairs_by_image.values())

    output_directory.mkdir(parents=True, exist_ok=True)
    write_rows(output_directory / "dpo_speed.jsonl", [build_preference_row(group[0]) for group in groups[:16]])
    caption_rows = [
        {"image": group[0]["image"], "prompt": CAPTION_PROMPT, "answer": group[0]["caption"]} for group in groups[:4]
    ]
    write_rows(output_directory / "grpo_speed.jsonl", caption_rows)
    for split, split_groups in (("train", groups[::2]), ("test", groups[1::2])):
        selected = [pair for group in split_groups for pair in group[:MAX_ROWS_PER_IMAGE]][:ROWS_PER_SPLIT]
        write_rows(output_directory / f"dpo_{split}.jsonl", [build_preference_row(pair) for pair in selected])
        choice_rows = [build_choice_row(pair, index) for index, pair in enumerate(selected)]
        write_rows(output_directory / f"grpo_{split}.jsonl", choice_rows)
        print(f"{split}: {len(selected)} rows, {len({pair['image'] for pair in selected})} images")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
