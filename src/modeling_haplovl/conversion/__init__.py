"""Building a HaploVL from pretrained models, or from a released checkpoint."""
