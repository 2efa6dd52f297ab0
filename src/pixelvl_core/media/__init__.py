"""Image loading, patch extraction and input size limits."""
