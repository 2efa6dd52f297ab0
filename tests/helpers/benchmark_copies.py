"""Two synthetic rows of each benchmark, in its dataset's schema and under its Hub id."""

import io
import json
import zipfile

import datasets

import tiny

LETTERS, ANIMALS = "AB", ["cat", "dog"]
BLINK_SUBSETS = [
    *("Art_Style", "Counting", "Forensic_Detection", "Functional_Correspondence"),
    *("IQ_Test", "Jigsaw", "Multi-view_Reasoning", "Object_Localization"),
    *("Relative_Depth", "Relative_Reflectance", "Semantic_Correspondence", "Spatial_Relation"),
    *("Visual_Correspondence", "Visual_Similarity"),
]


def _build_schemas(index):
    """Return the subsets, the splits and the row `index` by Hub id. Only row 0 has the answer A or yes."""
    image, letter, yes = tiny.create_image(64, 64, index), LETTERS[index], ["yes", "no"][index]
    base, lmms = (
        {"image": image, "question": "Which?", "question_id": str(index), "answer": letter},
        "lmms-lab-encoder/",
    )
    choices = {"prompt": "Which?\n(A) cat\n(B) dog", "choices": ANIMALS, "answer": f"({letter})", "idx": index}
    hallusion = {"category": "VD", "subcategory": "x", "set_id": "0", "figure_id": "0", "gt_answer": "10"[index]}
    mmbench = {
        "index": index,
        "hint": "nan",
        "A": "cat",
        "B": "dog",
        "C": "nan",
        "D": "nan",
        "source": "x",
        "split": "dev",
    }
    return {
        lmms + "SEED-Bench": (
            [],
            ["test"],
            base | {"image": [image], "data_type": "image"} | {f"choice_{c}": c for c in "abcd"},
        ),
        "VisuLogic/VisuLogic": (
            [],
            ["train"],
            {"question": "Which?", "label": letter, "image_path": f"images/{index}.png"},
        ),
        "Lin-Chen/MMStar": ([], ["val"], base | {"index": index, "category": "math", "l2_category": "geometry"}),
        lmms + "MME": (
            [],
            ["test"],
            base
            | {
                "question": "Is it? Please answer yes or no.",
                "question_id": "0",
                "answer": yes.title(),
                "category": "existence",
            },
        ),
        "nyu-visionx/CV-Bench": (
            ["2D", "3D"],
            ["test"],
            base | choices | {"source": "COCO", "task": "Count", "type": "2D"},
        ),
        "XAI/vlmsareblind": (
            [],
            ["valid"],
            {"image": image, "prompt": "How many?", "groundtruth": str(index), "task": "Nested Squares"},
        ),
        lmms + "RefCOCO": (
            [],
            ["val", "testA", "testB"],
            base | {"answer": ["the dog"], "bbox": [32.0 * index, 0.0, 32.0, 32.0]},
        ),
        lmms + "ScienceQA": (["ScienceQA-IMG"], ["test"], base | {"hint": "", "choices": ANIMALS, "answer": index}),
        "BLINK-Benchmark/BLINK": (
            BLINK_SUBSETS,
            ["val"],
            choices | {"image_1": image, "image_2": image, "sub_task": "Counting"},
        ),
        lmms + "HallusionBench": ([], ["image"], base | hallusion | {"question": "Is it?"}),
        lmms + "POPE": ([], ["test"], base | {"question": "Is it?", "answer": yes}),
        lmms + "ai2d": ([], ["test"], base | {"options": ANIMALS, "answer": str(index)}),
        lmms + "RealWorldQA": ([], ["test"], base | {"question": "Which?\nA. cat\nB. dog"}),
        lmms + "MMMU": (
            [],
            ["validation"],
            {
                "id": f"validation_Art_{index}",
                "question": "<image 1> Which?",
                "options": str(ANIMALS),
                "image_1": image,
                "answer": letter,
                "question_type": "multiple-choice",
            },
        ),
        lmms + "MMBench": (["en"], ["dev"], base | mmbench | {"category": "x", "L2-category": "y"}),
        lmms + "VQAv2": (
            [],
            ["validation"],
            base | {"answers": [{"answer": yes, "answer_id": k} for k in range(10)], "question": "Is it?"},
        ),
        lmms + "GQA": (
            ["testdev_balanced_instructions", "testdev_balanced_images"],
            ["testdev"],
            base | {"question": "Is it?", "answer": yes, "id": str(index), "imageId": str(index)},
        ),
        "lmms-lab-eval/MMVP": (
            [],
            ["train"],
            {
                "image": image,
                "Index": index + 1,
                "Question": "Which?",
                "Options": "(a) cat (b) dog",
                "Correct Answer": f"({letter.lower()})",
            },
        ),
    }


def write_benchmark_copies(root, hub_cache):
    for (name, (subsets, splits, first)), (_, _, second) in zip(
        _build_schemas(0).items(), _build_schemas(1).values(), strict=True
    ):
        datasets.Dataset.from_list([first, second]).to_parquet(root / name / "rows.parquet")
        files = [{"split": split, "path": "rows.parquet"} for split in splits]
        configs = [{"config_name": subset, "data_files": files} for subset in subsets or ["default"]]
        (root / name / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    (root / "lisa").mkdir()
    tiny.create_image(200, 100).save(root / "lisa" / "0.png")
    lisa = [
        {"image": "0.png", "problem": "Give the bounding box.", "solution": [100 * index, 0, 100 * index + 100, 50]}
        for index in (0, 1)
    ]
    (root / "lisa" / "lisa_test.json").write_text(json.dumps(lisa))

    visulogic = root / "VisuLogic" / "VisuLogic"
    (visulogic / "README.md").unlink()
    (visulogic / "rows.parquet").unlink()
    (visulogic / "data.jsonl").write_text(
        "\n".join(json.dumps(_build_schemas(index)["VisuLogic/VisuLogic"][2]) for index in (0, 1))
    )
    # Its task fetches the images itself, so they go in the Hub client's cache.
    cache_directory, sha = hub_cache / "datasets--VisuLogic--VisuLogic", "0" * 40
    for directory in (cache_directory / "refs", cache_directory / "snapshots" / sha):
        directory.mkdir(parents=True)
    (cache_directory / "refs" / "main").write_text(sha)
    with zipfile.ZipFile(cache_directory / "snapshots" / sha / "images.zip", "w") as archive:
        for index in (0, 1):
            tiny.create_image(seed=index).save(content := io.BytesIO(), "png")
            archive.writestr(f"images/{index}.png", content.getvalue())
