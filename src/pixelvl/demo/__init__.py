"""A web page for trying a model."""

from pixelvl.demo.server import serve

__all__ = ["serve"]
