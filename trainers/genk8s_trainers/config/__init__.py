"""Typed settings: their declaration, the keys common to all families, and how layers of them are merged."""

from genk8s_trainers.config.schema import Config, DataConfig, SampleConfig
from genk8s_trainers.config.settings import setting

__all__ = ["Config", "DataConfig", "SampleConfig", "setting"]
