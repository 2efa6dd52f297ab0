"""Registers `lmms-eval --model pixelvl`, through an entry point."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("pixelvl", chat_class_path="pixelvl.evaluation.harness.plugin.PixelVL")
