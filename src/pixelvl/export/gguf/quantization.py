"""The weight types of a GGUF export. The command line imports this module, so it must not import torch."""

FLOAT_QUANTIZATIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# The converter writes these itself. The others need `llama-quantize`.
CONVERTER_QUANTIZATIONS = (*FLOAT_QUANTIZATIONS.values(), "q8_0")
QUANTIZATIONS = (*CONVERTER_QUANTIZATIONS, "q6_k", "q5_k_m", "q5_0", "q4_k_m", "q4_0", "q3_k_m", "q2_k")


def get_projector_quantization(quantization: str) -> str:
    """Return the weight type of the vision tower and projector, given that of the language model."""
    if quantization == "bf16":  # f32 holds the same values, and llama.cpp's bfloat16 tower is very slow on a CPU
        return "f32"
    return quantization if quantization in CONVERTER_QUANTIZATIONS else "q8_0"


def get_merge_dtype_name(quantization: str) -> str:
    """Return the dtype of the weights that the converter reads.

    The converter rounds to the nearest value, which would discard a small update. A float type is therefore reached
    beforehand, by stochastic rounding. float16 is finer than every integer type.
    """
    dtype_names = {float_type: dtype_name for dtype_name, float_type in FLOAT_QUANTIZATIONS.items()}
    return dtype_names.get(quantization, "float16")
