"""The types that operations take: layer shapes, quantization formats, LoRA operands and sparse attention."""
