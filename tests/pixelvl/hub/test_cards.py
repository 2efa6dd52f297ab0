import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from trl.trainer.utils import generate_model_card

from pixelvl.hub.cards.licenses import resolve_inherited_license
from pixelvl.hub.cards.merging import merge_card, parse_card, read_local_card
from pixelvl_core.errors import InputError

METADATA = {"library_name": "transformers", "license": "mit", "tags": ["pixelvl"]}
CODE = "```python\nfirst = 1\n\n\nsecond = 2\n```"


def merge_cards(local="", remote="", version=1, **metadata):
    contents = [content.encode() if isinstance(content, str) else content for content in (local, remote)]
    cards = [parse_card(content, "README.md") for content in contents]
    return merge_card(METADATA | metadata, f"# name\n\n## Use\n\nVersion {version}.\n", *cards, {})


def list_paragraphs(card):
    text = ModelCard(card).text.strip()
    return [paragraph for paragraph in text.split("\n\n") if not paragraph.startswith("<!--")]


def test_merge_card_keeps_user_content_and_replaces_generated_content():
    local = f"---\nlanguage: [cy]\ntags: [maps]\n---\n# Mine\n\nFrom the folder.\n\n{CODE}\n"
    first = merge_cards(local)
    assert merge_cards(local, first) == first == merge_cards(b"\xef\xbb\xbf" + local.replace("\n", "\r\n").encode())
    edited = first.replace("license: mit", "license: gpl-3.0") + "\nFrom the Hub.\n"
    second = ModelCard(merge_cards(local.replace("From the folder.", "Reworded."), edited, 2))
    assert (second.data.license, second.data.language, second.data.tags) == ("gpl-3.0", ["cy"], ["pixelvl", "maps"])
    expected = ["# Mine", "Reworded.", *CODE.split("\n\n"), "## Use", "Version 2.", "From the Hub."]
    assert list_paragraphs(str(second)) == expected
    third = merge_cards("", str(second), 3)
    assert list_paragraphs(third) == [*expected[:-2], "Version 3.", expected[-1]]
    assert "license: llama3" in merge_cards(remote=edited, license="llama3")
    assert "license: apache-2.0" in merge_cards(remote=first, license="apache-2.0")


def test_merge_card_does_not_duplicate_downloaded_card():
    first = merge_cards("A note.")
    assert merge_cards(first, first, 2).count("A note.") == 1 and "Version 1." not in merge_cards(first, first, 2)


def test_merge_card_omits_blank_peft_card_but_keeps_user_text(tmp_path, model):
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    blank = (tmp_path / "README.md").read_text()
    assert "[More Information Needed]" in blank and model.name_or_path in blank
    assert (
        list_paragraphs(merge_cards(blank))
        == list_paragraphs(merge_cards(remote=blank))
        == list_paragraphs(merge_cards())
    )
    assert model.name_or_path not in merge_cards(blank)
    extended = blank.replace("### Framework versions", "\nOn maps.\n\n### Framework versions")
    assert list_paragraphs(merge_cards(extended)) == ["On maps.", *list_paragraphs(merge_cards())]
    assert "**Developed by:** Ada" in merge_cards(blank.replace("by:** [More Information Needed]", "by:** Ada", 1))


def test_trainer_card_text_is_omitted_with_warning_until_tag_is_removed(tmp_path, caplog):
    file = tmp_path / "README.md"
    generate_model_card(str(tmp_path), "run", "ada/run", None, ["sft"], None, None, "SFT").save(file)
    card = merge_cards(str(read_local_card(file)))
    assert list_paragraphs(card) == list_paragraphs(merge_cards()) and str(tmp_path) not in card
    assert "remove its tag generated_from_trainer" in caplog.text
    file.write_text(file.read_text().replace("- generated_from_trainer\n", "") + "\nOn maps.")
    assert "On maps." in read_local_card(file).text


@pytest.mark.parametrize(("content", "message"), [("é".encode("cp1252"), "UTF-8"), (b"---\na: [\n---\n", "YAML")])
def test_parse_card_rejects_invalid_encoding_and_yaml(content, message):
    with pytest.raises(InputError, match=message):
        merge_cards(content)


@pytest.mark.parametrize(
    ("license_ids", "expected"),
    [
        (["mit", "apache-2.0"], {"license": "apache-2.0"}),
        (["apache-2.0", "llama3"], {"license": "llama3"}),
        (["cc-by-nc-4.0", "llama3"], {"license": "other", "license_name": "cc-by-nc-4.0-and-llama3"}),
        (["apache-2.0", None], {}),
    ],
)
def test_strictest_source_license_is_inherited(tmp_path, license_ids, expected):
    sources = [{"license": license_id} if license_id else {} for license_id in license_ids]
    assert resolve_inherited_license(sources, tmp_path, "") == expected
    (tmp_path / "NOTICE-weights.md").touch()
    assert resolve_inherited_license(sources, tmp_path, "")["extra_gated_eu_disallowed"]
