"""Publishes a model, an adapter or a codebook on the Hugging Face Hub."""

from pixelvl.hub.publishing import PushResult, push_to_hub

__all__ = ["PushResult", "push_to_hub"]
