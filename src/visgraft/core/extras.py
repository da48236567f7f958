"""Packages that only some users need."""

from importlib import import_module

from visgraft.core.errors import ConfigError, VisgraftError


def require_extra(extra: str, purpose: str, *modules: str, error: type[VisgraftError] = ConfigError) -> None:
    """Import `modules`, or raise `error` with the command that installs them."""
    for module in modules:
        try:
            import_module(module)
        except ImportError as cause:
            raise error(f'{purpose} needs {module}. Run: pip install "visgraft[{extra}]"') from cause
