"""Scores a model on a user's data, or on the papers' benchmarks through lmms-eval."""
