"""Building a UVU from pretrained models, and exporting it to its source's class."""
