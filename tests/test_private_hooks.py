"""An override of a private method would silently stop running if its library renamed the method."""

import importlib
import inspect
import pkgutil
from enum import Enum
from functools import cache, wraps
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

import tiny
from pixelvl.evaluation.scorers import YesNo
from pixelvl.loading import load_processor
from pixelvl.models.image_options import count_views_and_tokens
from pixelvl.training import train
from runs import create_dataset

pytestmark = pytest.mark.slow
PACKAGES = ("pixelvl", "pixelvl_core", "modeling_uvu", "modeling_haplovl", "tokenization_pixel")
# The upstream parameters of each overridden method. docs/architecture.md gives the reason for each override.
HOOKS = {
    "_finalize_model_loading": "model load_config loading_info",
    "_init_weights": "self module",
    "_preprocess": None,  # it gets every setting by keyword
    "_process_images": "self images kwargs",
    "_process_videos": "self videos kwargs",
    "_get_output_dir": "self trial",
    "_save_checkpoint": "self model trial",
    "_tokenize_prompts": "self prompts",
    "_generate_single_turn": "self prompt_ids images num_generations",
    "_get_per_token_logps_and_entropies": (
        "self model input_ids attention_mask logits_to_keep batch_size compute_entropy compute_aux_loss images "
        "sampling_mask"
    ),
    "_info": "self",
    "_compute": "self predictions references kwargs",
    "_get_config": "self name",
}


def is_project_class(cls):
    return cls.__module__.partition(".")[0] in PACKAGES and not issubclass(cls, Enum)  # `EnumType` adds private members


def find_project_classes():
    module_names = [
        module.name
        for package in PACKAGES
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    ]
    modules = [importlib.import_module(name) for name in module_names if "__main__" not in name]
    return {
        value
        for module in modules
        for value in vars(module).values()
        if inspect.isclass(value) and is_project_class(value)
    }


@cache
def find_overrides():
    """Return the library's method for each `(class, method_name)` that overrides a private method."""
    pytest.importorskip("lmms_eval")
    pytest.importorskip("gradio")
    upstream_methods = {}
    for cls in find_project_classes():
        library_bases = [base for base in cls.__mro__ if not is_project_class(base)]
        for project_base in filter(is_project_class, cls.__mro__):
            private_names = [name for name in vars(project_base) if name.startswith("_") and not name.startswith("__")]
            for name in private_names:
                methods = [
                    getattr(base, name) for base in library_bases if inspect.isfunction(getattr(base, name, None))
                ]
                if methods:
                    upstream_methods[project_base, name] = methods[0]
    return upstream_methods


def test_overrides_are_documented_and_match_upstream_signatures():
    assert {name for _, name in find_overrides()} == HOOKS.keys()
    docs = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    for (_, name), upstream in find_overrides().items():
        assert HOOKS[name] in (None, " ".join(inspect.signature(upstream).parameters)), name
        assert f"`{name}`" in docs


def test_libraries_call_every_override(tmp_path, monkeypatch, uvu_dir, warm_dir):
    from pixelvl.evaluation.harness.task_catalog import TaskCatalog

    called = set()

    def create_spy(cls, name):
        method = getattr(cls, name)

        @wraps(method)
        def record_call(*args, **kwargs):
            called.add((cls, name))
            return method(*args, **kwargs)

        return staticmethod(record_call) if isinstance(vars(cls)[name], staticmethod) else record_call

    for cls, name in find_overrides():
        monkeypatch.setattr(cls, name, create_spy(cls, name))
    train("sft", model=warm_dir, data=create_dataset(2), output_dir=tmp_path, use_cpu=True)
    grpo_options = {"max_completion_length": 2, "use_cpu": True}
    train("grpo", model=warm_dir, data=create_dataset(2), output_dir=tmp_path / "grpo", **grpo_options)
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(uvu_dir))
    processor = load_processor(warm_dir)
    tiny.encode_conversations(processor, tiny.create_conversation(videos=[tiny.create_frames(2)]))
    assert count_views_and_tokens(processor, [(64, 64)]) == [(1, 4)]
    YesNo().compute(predictions=["Yes"], references=["Yes"])
    with pytest.raises(Exception, match=r"POPE|Offline|offline"):
        monkeypatch.setattr("lmms_eval.api.task.ConfigurableTask.download", lambda *_: {}["POPE"])
        TaskCatalog().load_task_or_group(["pope"], "chat")
    assert called == find_overrides().keys()
