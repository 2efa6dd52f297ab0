"""Reads sources into typed examples, and validates, mixes and batches them."""
