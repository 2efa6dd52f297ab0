import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


@pytest.fixture(params=["haplo_dir", "warm_dir"])
def model_directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(model_directory):
    """Load the paper's model or a warm start. The latter gets nonzero fusion weights, as after training."""
    model = AutoModelForImageTextToText.from_pretrained(model_directory).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "fusion_gate" in name or "text_proj." in name:
            weight.normal_(0, 0.5 if "gate" in name else 0.02, generator=generator)
    return model


@pytest.fixture
def processor(model_directory):
    return AutoProcessor.from_pretrained(model_directory)
