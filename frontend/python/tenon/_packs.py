"""The packs that Python packages bring."""

import importlib.metadata
import importlib.util
import warnings


def _folders_of(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.submodule_search_locations is None:
        raise ImportError(f"there is no package {package!r}")
    return list(spec.submodule_search_locations)


def find_pack_folders() -> list[str]:
    """The folders of the packages that the entry points in `tenon.packs` name, in the order of the entries' names."""
    folders = []
    for entry in sorted(importlib.metadata.entry_points(group="tenon.packs"), key=lambda entry: entry.name):
        try:
            folders += _folders_of(entry.value)
        except Exception as error:  # finding `a.b` imports `a`, which may raise anything
            warnings.warn(f"the entry point {entry.name!r} in tenon.packs is ignored: {error}", stacklevel=2)
    return folders
