"""Conversion of a tuned model to the formats that other engines load."""
