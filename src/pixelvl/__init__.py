"""The PixelVL application: data, training and the command line. Nothing heavy is imported here."""

__version__ = "0.5.0"
