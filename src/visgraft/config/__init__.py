"""Settings from YAML or JSON, with dotted overrides, checked against a schema."""

from visgraft.config.load import format_config, save_config

__all__ = ["format_config", "save_config"]
