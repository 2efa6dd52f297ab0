"""Code shared by both models: image loading, processing, chat formats, the pixel head and loss, and serialization."""
