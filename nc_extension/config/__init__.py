"""The settings of a run, the presets that fill them in, and the command-line flags."""

from nc_extension.config.models import OUR_MODELS
from nc_extension.config.presets import PRESETS, resolve
from nc_extension.config.settings import OUR_BACKBONES, Scenario, Settings

__all__ = ["OUR_BACKBONES", "OUR_MODELS", "PRESETS", "Scenario", "Settings", "resolve"]
