import pytest

from tiny_families import BUILDERS


@pytest.fixture(params=BUILDERS)
def model_type(request):
    return request.param


@pytest.fixture
def model_directory(model_type, stock_dir):
    return stock_dir(model_type)
