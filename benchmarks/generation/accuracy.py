"""What the CPU kernels and int8 cost in accuracy, on ChartQA's questions: python accuracy.py CHARTS

KL is from stock float32, for each token of the reference answer. Accuracy is that of greedy answers.
"""

import json
import sys
from pathlib import Path

import torch

import stock
from inputs import SMOLVLM
from pixelvl.evaluation.scorers import SCORERS
from pixelvl.loading import load_for_inference

QUESTIONS = 80

if __name__ == "__main__":
    charts = Path(sys.argv[1])
    rows = json.loads((charts / "questions.json").read_bytes())[:QUESTIONS]
    loaders = {
        "Stock, float32": lambda: stock.load_model_and_processor(SMOLVLM, "float32"),
        "Stock, bfloat16": lambda: stock.load_model_and_processor(SMOLVLM),
        "Ours, bfloat16": lambda: load_for_inference(SMOLVLM, "bfloat16", "cpu", False),
        "Ours, int8": lambda: load_for_inference(SMOLVLM, "bfloat16", "cpu", False, int8=True),
    }
    reference_log_probs = None
    print("| Path | KL, nats | Accuracy |")
    for name, load in loaders.items():
        (model, processor), logits, answers, features = load(), [], [], {}
        for row in rows:
            question = f"{row['query']}\nAnswer with a single word or number."
            inputs = stock.encode_conversations(
                processor, [stock.create_conversation(charts / "png" / row["imgname"], question)]
            )
            prompt, reference = inputs["input_ids"], processor.tokenizer(f" {row['label']}", return_tensors="pt")
            with torch.inference_mode():
                if row["imgname"] not in features:
                    features = {row["imgname"]: model.get_image_features(inputs["pixel_values"].to(model.dtype))}
                image = {"mm_encoder_outputs": {"image": features[row["imgname"]]}}
                input_ids = torch.cat([prompt, reference["input_ids"]], 1)
                logits.append(model(input_ids, **image).logits[0, prompt.shape[1] - 1 :].float())
                generated_ids = model.generate(input_ids=prompt, **image, max_new_tokens=8)[0, prompt.shape[1] :]
            answers.append(processor.decode(generated_ids, skip_special_tokens=True))
        log_probs = torch.cat(logits).log_softmax(1)
        reference_log_probs = log_probs if reference_log_probs is None else reference_log_probs
        divergence = (reference_log_probs.exp() * (reference_log_probs - log_probs)).sum(1).mean()
        score = SCORERS["relaxed"]().compute(predictions=answers, references=[row["label"] for row in rows])
        print(f"| {name} | {divergence:.4f} | {score['accuracy']:.1%} |", flush=True)
