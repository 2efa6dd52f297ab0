"""Train, and score held-out images before and after: python learning.py dpo|grpo MODEL DATA_DIRECTORY OUTPUT_DIRECTORY

DPO's score is whether the true caption is more probable than the false one. GRPO's is whether the greedy answer is the
correct letter. Intervals come from a bootstrap over images, since rows of one image are not independent.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from pixelvl.data.row_sizes import RowReader
from pixelvl.data.screening import RowValidator, UsableRows
from pixelvl.data.sources import open_rows
from pixelvl.engine.engine import Engine
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.evaluation.scorers import MultipleChoice
from pixelvl.loading import load_for_inference
from pixelvl.models.tower_cache import TowerCache
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training import train
from pixelvl.training.dpo.pairs import PairCollator
from pixelvl.training.post_training.completion_batch import PromptCompletion, build_shared_batch, enable_shared_prompts
from pixelvl.training.post_training.example_batches import RowHandle
from pixelvl.training.post_training.scoring import score_completions

ANSWER_TOKENS = 5
BOOTSTRAP_SAMPLES = 10_000
TRAINING_OPTIONS = {"do_image_splitting": False, "bf16": False, "save_strategy": "no"}
METHOD_OPTIONS = {"dpo": {"learning_rate": 2e-4}, "grpo": {"max_completion_length": ANSWER_TOKENS}}


@torch.no_grad()
def score_pairs(vlm: VisionLanguageModel, rows: UsableRows, tower_cache: TowerCache) -> list[float]:
    if not enable_shared_prompts(vlm):
        sys.exit("The model cannot share a prompt between its completions.")
    collate_pairs, scores = PairCollator(RowReader(vlm.processor)), []
    with vlm.reuse_tower_features(tower_cache):
        for index in range(len(rows)):
            [pair] = collate_pairs([RowHandle(rows, index)])["pairs"]
            answers = (pair.chosen_ids, pair.rejected_ids)
            batch = build_shared_batch(vlm, [PromptCompletion(pair.prompt, token_ids) for token_ids in answers])
            chosen, rejected = score_completions(vlm, batch, max(map(len, answers))).log_probs.sum(1)
            scores.append(float(chosen > rejected))
    return scores


def score_choices(vlm: VisionLanguageModel, rows: UsableRows, tower_cache: TowerCache) -> list[float]:
    engine, params = Engine(vlm.model, vlm.processor, batch_size=16), SamplingParams(max_new_tokens=ANSWER_TOKENS)
    prompts = [engine.encode_prompt(rows.get_example(index).prompt) for index in range(len(rows))]
    requests = [engine.add_request(prompt, params) for prompt in prompts]
    with engine.model.reuse_tower_features(tower_cache):
        while engine.unfinished_count:
            engine.step()
    results = MultipleChoice(keep_in_memory=True).compute(
        predictions=[request.get_completion().answer for request in requests],
        references=[row["answer"] for row in rows.source.rows],
        questions=[row["question"] for row in rows.source.rows],
    )
    print(f"Unparsed answers: {results['unparsed']}", file=sys.stderr)
    return results["scores"]


def summarize_scores(scores: np.ndarray, images: list[str]) -> dict[str, object]:
    """Return the mean and its 95% interval, in percent."""
    image_indices = np.unique(images, return_inverse=True)[1]
    sums, counts = np.bincount(image_indices, scores), np.bincount(image_indices)
    samples = np.random.default_rng(0).integers(len(sums), size=(BOOTSTRAP_SAMPLES, len(sums)))
    interval = np.percentile(100 * sums[samples].sum(1) / counts[samples].sum(1), [2.5, 97.5])
    return {"mean": round(100 * scores.mean(), 1), "interval": interval.round(1).tolist()}


def main(method: str, model_name: str, data_directory: str, output_directory: str) -> None:
    options = TRAINING_OPTIONS | METHOD_OPTIONS[method]
    data = Path(data_directory, f"{method}_train.jsonl")
    if not Path(output_directory, "train_results.json").exists():  # a finished run is only scored
        train(method, model=model_name, data=data, output_dir=output_directory, **options)

    rows = RowValidator(RowReader(None)).select_usable(open_rows(Path(data_directory, f"{method}_test.jsonl")))
    score_rows, tower_cache, scores = score_pairs if method == "dpo" else score_choices, TowerCache(), {}
    for name, location in (("before", model_name), ("after", output_directory)):
        vlm = VisionLanguageModel(*load_for_inference(location, "float32", do_image_splitting=False))
        scores[name] = np.array(score_rows(vlm, rows, tower_cache))
    scores["difference"] = scores["after"] - scores["before"]
    images = [row["image"] for row in rows.source.rows]
    summary = {name: summarize_scores(values, images) for name, values in scores.items()}
    print(json.dumps({"rows": len(images), "images": len(set(images)), **summary}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
