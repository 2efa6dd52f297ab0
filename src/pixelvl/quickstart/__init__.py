"""The whole job at a small size, on photographs that need no download."""
