"""Typed settings: their declaration, the keys common to all families, and how layers of them are merged."""

from genk8s_trainers.config.data import DataConfig, EvalConfig
from genk8s_trainers.config.schema import Config, SampleConfig
from genk8s_trainers.config.settings import setting

__all__ = ["Config", "DataConfig", "EvalConfig", "SampleConfig", "setting"]
