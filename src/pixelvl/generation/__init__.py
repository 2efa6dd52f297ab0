"""Conversations and batches of questions, with each image encoded once."""
