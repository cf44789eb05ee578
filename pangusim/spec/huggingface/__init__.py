"""Hugging Face configs: reading one as a Model, and writing one for a Model."""

from pangusim.spec.huggingface.reading import from_config, is_config
from pangusim.spec.huggingface.writing import to_config

__all__ = ["from_config", "is_config", "to_config"]
