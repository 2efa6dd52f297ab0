"""`pixelvl export --format gguf`. The tests that run llama.cpp are skipped unless it is installed."""

import re
import shutil
from pathlib import Path

import pytest
import skimage.data
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, TokenizersBackend

import servers
import tiny
import tiny_families
from pixelvl.building import make_uvu
from pixelvl.cli.main import main
from pixelvl.export import stock_checkpoint
from pixelvl.export.gguf import llama_cpp
from pixelvl.export.gguf.checkpoint import export_gguf
from pixelvl.export.gguf.families import get_llama_cpp_settings
from pixelvl.export.gguf.templates import build_llama_cpp_template, get_image_format
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference, load_processor, locate_vlm
from pixelvl.models.image_options import set_image_options
from pixelvl_core.errors import InputError

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEDIA_MARKER = "<__media_Ab3__>"
# The text that each processor expands an image to. llama.cpp puts the same tokens around an image's features.
IMAGE_PATTERNS = {
    "idefics3": "<fake_token_around_image><global-img>(<image>)+<fake_token_around_image>",
    "smolvlm": "<fake_token_around_image><global-img>(<image>)+<fake_token_around_image>",
    "qwen2_5_vl": r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>",
    "qwen3_vl": r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>",
    "qwen3_5": r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>",
    "gemma3": "<start_of_image>(<image_soft_token>)+<end_of_image>",
    "gemma4": r"<\|image>(<\|image\|>)+<image\|>",
}


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    monkeypatch.setattr(stock_checkpoint, "load_with_reference", lambda *_: pytest.fail("Weights were loaded."))


@pytest.fixture
def hide_llama_cpp(monkeypatch, tmp_path):
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(llama_cpp, "_DEBIAN_ROOT", tmp_path)


@pytest.fixture
def require_llama_cpp():
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        pytest.skip("needs llama-server and llama-quantize on PATH")
    try:
        llama_cpp.find_converter()
    except InputError:
        pytest.skip("needs llama.cpp's converter: set LLAMA_CPP_DIR")


def write_mock_converter(directory, architecture):
    """It supports one architecture, and fails to convert it."""
    directory.mkdir()
    (directory / "convert_hf_to_gguf.py").write_text(
        "import sys\n"
        "if '--print-supported-models' not in sys.argv:\n"
        "    raise ValueError('Can not map tensor')\n"
        f"print('TEXT models:\\n  - Qwen3VLForConditionalGeneration\\nMMPROJ models:\\n  - {architecture}')\n"
    )
    return directory


def run_exported_server(directory):
    options = ["--host", "127.0.0.1", "--port", "{port}", "--ctx-size", "2048", "--threads", "1", "--no-warmup"]
    return servers.run_server(directory / "serve.sh", *options)


def count_prompt_tokens(processor, question, image_file):
    conversation = tiny.create_conversation(question, [str(image_file)])
    return tiny.encode_conversations(processor, [conversation])["input_ids"].shape[1]


@pytest.mark.usefixtures("forbid_weight_loading", "hide_llama_cpp")
@pytest.mark.parametrize("kind", ["llava", "llava_next", "llava_onevision", "internvl"])
def test_export_names_unsupported_families_before_loading_weights(tmp_path, stock_dir, kind):
    with pytest.raises(InputError, match=f"{kind}', and llama.cpp's converter lacks LLaVA 1.5, .* and InternVL"):
        export_gguf(stock_dir(kind), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("forbid_weight_loading", "hide_llama_cpp")
def test_export_refuses_haplovl_before_loading_weights(tmp_path, warm_dir):
    with pytest.raises(InputError, match=r"HaploVL.*pixelvl serve"):
        export_gguf(warm_dir, tmp_path / "out")


@pytest.mark.usefixtures("forbid_weight_loading", "hide_llama_cpp")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format gguf", "git clone --depth 1 https://github.com/ggml-org/llama.cpp"),
        ("--format gguf --llama-cpp missing", "missing' has no convert_hf_to_gguf.py. Run `git clone"),
        ("--format gguf --llama-cpp mock --quantization Q4_K_M", "conda install -c conda-forge llama.cpp"),
        ("--format gguf --llama-cpp mock", "lacks Qwen3VLForConditionalGeneration. Update llama.cpp"),
        ("--quantization q8_0", "Add --format gguf"),
    ],
)
def test_export_command_reports_missing_requirement(tmp_path, monkeypatch, capsys, stock_dir, options, message):
    monkeypatch.chdir(tmp_path)
    write_mock_converter(tmp_path / "mock", "Idefics3ForConditionalGeneration")
    assert main(["export", str(stock_dir("qwen3_vl")), "--out", "out", *options.split()]) != 0
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_export_reports_converter_failure_and_saves_nothing(tmp_path, stock_dir):
    checkout = write_mock_converter(tmp_path / "mock", "Qwen3VLForConditionalGeneration")
    with pytest.raises(InputError, match="exit status 1: ValueError: Can not map tensor"):
        export_gguf(stock_dir("qwen3_vl"), tmp_path / "out", llama_cpp=checkout)
    assert [path.name for path in tmp_path.iterdir()] == ["mock"]


@pytest.mark.parametrize(
    ("options", "longest_edge"),
    [({}, 192), ({"max_tiles": 4}, 128), ({"max_tiles": 1}, 0), ({"do_image_splitting": False}, 0)],
)
def test_smolvlm_settings_follow_image_splitting(stock_dir, options, longest_edge):
    location = locate_vlm(stock_dir("idefics3"))
    processor = load_processor(location)
    set_image_options(processor, **options)
    settings = get_llama_cpp_settings(location.config, processor)
    assert settings.image_processor == {"size": {"longest_edge": longest_edge}}


def test_gemma3_settings_refuse_pan_and_scan(stock_dir):
    location = locate_vlm(stock_dir("gemma3"))
    processor = load_processor(location)
    processor.image_processor.do_pan_and_scan = True
    with pytest.raises(InputError, match="do_pan_and_scan"):
        get_llama_cpp_settings(location.config, processor)


@pytest.mark.parametrize("kind", IMAGE_PATTERNS)
def test_llama_cpp_template_renders_processor_prompt(stock_dir, kind):
    processor = AutoProcessor.from_pretrained(stock_dir(kind))
    if kind in ("idefics3", "smolvlm"):
        processor.image_processor.do_image_splitting = False
    conversation = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        *tiny.create_conversation("First?", [tiny.create_image(), tiny.create_image()], "red"),
        *tiny.create_conversation("And <__media here?", []),
    ]
    input_ids = tiny.encode_conversations(processor, [conversation])["input_ids"][0]
    expected = re.sub(IMAGE_PATTERNS[kind], MEDIA_MARKER, processor.decode(input_ids))

    settings = get_llama_cpp_settings(locate_vlm(stock_dir(kind)).config, processor)
    template = build_llama_cpp_template(processor, get_image_format(processor, settings.image_separator))
    messages = [
        {"role": message["role"], "content": "".join(part.get("text", MEDIA_MARKER) for part in message["content"])}
        for message in conversation
    ]
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    assert expected.count(MEDIA_MARKER) == 2
    assert processor.tokenizer.apply_chat_template(messages, **options) == expected


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.usefixtures("require_llama_cpp")
def test_llama_server_answers_like_single_view_uvu(tmp_path):
    uvu_directory, output_directory, image_file = tmp_path / "uvu", tmp_path / "out", tmp_path / "cat.png"
    make_uvu(uvu_directory, from_vlm=SMOLVLM, do_image_splitting=False)
    Image.fromarray(skimage.data.cat()).save(image_file)
    options = ["--out", str(output_directory), "--format", "gguf", "--quantization", "q8_0"]
    assert main(["export", str(uvu_directory), *options]) == 0
    file_names = sorted(path.name for path in output_directory.iterdir())
    assert file_names == ["Modelfile", "chat_template.jinja", "mmproj.gguf", "model.gguf", "serve.sh"]

    question = "Which animal is this? Answer with one word."
    with run_exported_server(output_directory) as client:
        reply = servers.request_answer(client, "any", image_file, question, 8)
    model, processor = load_for_inference(uvu_directory)
    assert reply.choices[0].message.content.strip() == Chat(model, processor).ask(question, [image_file]) == "Cat."
    # llama.cpp always puts the token "\n\n" before SmolVLM's global view. The processor does so only after tiles.
    assert reply.usage.prompt_tokens == count_prompt_tokens(processor, question, image_file) + 1


def create_convertible_tokenizer(special_tokens, eos_token="<|im_end|>", bos_token=None, **named_tokens):
    """The converter refuses a vocabulary that it does not recognize, so this extends a published one."""
    backend = AutoTokenizer.from_pretrained(SMOLVLM).backend_tokenizer
    backend.add_special_tokens(["<pad>", *special_tokens])
    roles = {"eos_token": eos_token, "pad_token": "<pad>", "bos_token": bos_token}
    return TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named_tokens, **roles)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.usefixtures("require_llama_cpp")
def test_llama_server_applies_qwen_image_token_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_families, "create_tokenizer", create_convertible_tokenizer)
    model_directory = tiny_families.save_family(tmp_path / "model", "qwen3_vl")
    processor = load_processor(model_directory)
    set_image_options(processor, max_image_tokens=100)
    processor.save_pretrained(model_directory)
    export_gguf(model_directory, tmp_path / "out", quantization="q4_0")
    with run_exported_server(tmp_path / "out") as client:
        for size in [(900, 600), (100, 80)]:  # above the maximum, and below the minimum
            Image.new("RGB", size, "navy").save(image_file := tmp_path / "image.png")
            reply = servers.request_answer(client, "any", image_file, "What is this?", 1)
            assert reply.usage.prompt_tokens == count_prompt_tokens(processor, "What is this?", image_file)
