"""Packages that only some users need."""

from importlib import import_module

from visgraft.core.errors import ConfigError, VisgraftError


def require_extra(extra: str, purpose: str, *modules: str, error: type[VisgraftError] = ConfigError) -> None:
    """Import `modules`, or raise `error` with the cause and the command that installs them."""
    for module in modules:
        try:
            import_module(module)
        except MemoryError:
            raise
        except Exception as cause:  # A package built for other versions of its own fails in any way.
            if isinstance(cause, ModuleNotFoundError) and f"{module}.".startswith(f"{cause.name}."):
                raise error(f'{purpose} needs {module}. Run: pip install "visgraft[{extra}]"') from cause
            line = str(cause).strip().partition("\n")[0].rstrip(".")
            raise error(
                f"{purpose} needs {module}, which is installed but fails on import ({type(cause).__name__}: {line}). "
                f'`pip check` lists the packages that clash, and pip install -U "visgraft[{extra}]" may mend them.'
            ) from cause
