import pytest

from pixelvl.loading import load_for_inference


@pytest.fixture
def load_kind(request, stock_dir):
    """Return a function that loads a stock family by name, or a native model by its fixture's name."""

    def load(kind):
        directory = request.getfixturevalue(kind) if kind.endswith("_dir") else stock_dir(kind)
        model, processor = load_for_inference(directory, "float32", "cpu")
        return model.requires_grad_(False), processor

    return load
