"""Parsing and validation of recipes and training options."""
