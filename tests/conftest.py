import gc
import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import isolated_environment
import tiny
from pixelvl.building import attach_codebook, make_haplovl, make_uvu
from pixelvl.training import train
from tiny_families import save_family
from tokenization_pixel import PixelCodebook


def pytest_collection_finish():
    """Accelerate collects garbage at the start of each run. Exclude the libraries' million objects from that scan."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Also exclude the modules that a test imports lazily."""
    module_count = len(sys.modules)
    result = yield
    if len(sys.modules) > module_count + 20:
        gc.collect()
        gc.freeze()
    return result


def pytest_unconfigure():
    gc.unfreeze()  # otherwise torch reports the frozen objects as leaked


@pytest.fixture(autouse=True)
def skip_plot_rendering(request):
    """Rendering `losses.png` takes longer than the steps of most runs here. The marker `plots` turns it back on."""

    def save_blank_image(figure, file, **options):
        Image.new("RGB", (1, 1)).save(file, "png")

    if request.node.get_closest_marker("plots"):
        yield
    else:
        with mock.patch.object(Figure, "savefig", save_blank_image):
            yield


@pytest.fixture(scope="session")
def test_data():
    if "PIXELVL_TEST_DATA" not in os.environ:
        pytest.skip("PIXELVL_TEST_DATA is not set")
    return Path(os.environ["PIXELVL_TEST_DATA"], "data")


@pytest.fixture(scope="session")
def tower_dir(tmp_path_factory):
    return tiny.save_tower(tmp_path_factory.mktemp("tower"))


@pytest.fixture(scope="session")
def llm_dir(tmp_path_factory):
    return tiny.save_llm(tmp_path_factory.mktemp("llm"))


@pytest.fixture(scope="session")
def vlm_dir(tmp_path_factory):
    return tiny.save_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def codebook_dir(tmp_path_factory):
    """The four colours of `tiny.create_colour_rows`, with their true, equal frequencies."""
    directory = tmp_path_factory.mktemp("codebook")
    codebook = PixelCodebook.from_codewords(tiny.create_flat_patches(tiny.COLOURS.values()))
    codebook.counts.fill_(100)
    codebook.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def uvu_dir(tmp_path_factory, tower_dir, llm_dir, codebook_dir):
    """The paper's pair at a tiny size: SigLIP-2 NaFlex and Qwen2.5, with its free pixel head."""
    without_codebook, directory = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("uvu")
    make_uvu(without_codebook, vision=tower_dir, llm=llm_dir)
    attach_codebook(codebook_dir, without_codebook, directory, head_type="free")
    return directory


@pytest.fixture(scope="session")
def imported_dir(tmp_path_factory, vlm_dir):
    """A UVU without a codebook."""
    directory = tmp_path_factory.mktemp("imported")
    make_uvu(directory, from_vlm=vlm_dir, do_image_splitting=False)
    return directory


@pytest.fixture(scope="session")
def vit_dir(tmp_path_factory):
    return tiny.save_tower(tmp_path_factory.mktemp("vit"), "siglip")


@pytest.fixture(scope="session")
def haplo_dir(tmp_path_factory, vit_dir, llm_dir, codebook_dir):
    """A HaploVL as in the paper, with up to four tiles of 4 x 4 patches."""
    directory = tmp_path_factory.mktemp("haplo")
    make_haplovl(directory, vision=vit_dir, llm=llm_dir, codebook=codebook_dir, max_tiles=4)
    return directory


@pytest.fixture(scope="session")
def warm_dir(tmp_path_factory, vlm_dir, codebook_dir):
    """A HaploVL warm-started from the tiny SmolVLM."""
    directory = tmp_path_factory.mktemp("warm")
    make_haplovl(directory, from_vlm=vlm_dir, codebook=codebook_dir, do_image_splitting=False)
    return directory


@pytest.fixture(scope="session")
def tuned_dirs(tmp_path_factory, uvu_dir):
    """A finished `sft` run and a finished `lora` run on `uvu_dir`, each with its trainer's checkpoint-2."""
    directory = tmp_path_factory.mktemp("tuned")
    rows = tiny.write_rows(directory / "rows.jsonl", tiny.create_colour_rows(8))
    options = {"max_steps": 2, "learning_rate": 0.01, "warmup_steps": 0, "use_cpu": True, "disable_tqdm": True}
    for recipe in ("sft", "lora"):
        train(
            recipe,
            model=uvu_dir,
            data=rows,
            eval_data=rows,
            output_dir=directory / recipe,
            media_root=str(directory),
            **options,
        )
    return directory / "sft", directory / "lora"


@pytest.fixture(scope="session")
def isolated_python(tmp_path_factory):
    return isolated_environment.create_environment(tmp_path_factory.mktemp("isolated"))


@pytest.fixture
def model(uvu_dir):
    return AutoModelForImageTextToText.from_pretrained(uvu_dir)


@pytest.fixture
def processor(uvu_dir):
    return AutoProcessor.from_pretrained(uvu_dir)


@pytest.fixture
def data_file(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.create_colour_rows(8))


@pytest.fixture
def photos_dir(tmp_path):
    directory = tmp_path / "my photos é"
    directory.mkdir()
    for seed in range(4):
        tiny.create_image(160, 128, seed).save(directory / f"{seed}.PNG")
    return directory


@pytest.fixture(scope="session")
def stock_dir(tmp_path_factory):
    """A function from the name of a stock family, and optionally a dtype, to the directory of a tiny model."""
    return cache(lambda family, *dtype: save_family(tmp_path_factory.mktemp(family), family, *dtype))
