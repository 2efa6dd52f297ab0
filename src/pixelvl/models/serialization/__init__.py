"""Locates and saves models and adapters, with their pixel heads, fingerprints and provenance."""
