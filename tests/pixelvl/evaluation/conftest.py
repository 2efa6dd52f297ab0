import pytest
from PIL import ImageFile


@pytest.fixture(autouse=True)
def refuse_truncated_images(monkeypatch):
    """Importing lmms-eval's tasks lets Pillow read truncated files, in the whole process."""
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
