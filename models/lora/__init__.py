"""Converts LoRA adapters from PEFT's format, stores them as files, and holds them on a rank's device."""
