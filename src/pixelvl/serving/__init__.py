"""An OpenAI-compatible server."""

from pixelvl.serving.server import serve

__all__ = ["serve"]
