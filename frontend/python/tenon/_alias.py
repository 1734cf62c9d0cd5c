"""Lets one of Tenon's packages stand in for another project's."""

import sys


def install_as(package: str, name: str) -> None:
    """From here on, `import name` gives `package`, and likewise for its modules, which must have been imported."""
    for taken in [module for module in sys.modules if module.partition(".")[0] == name]:
        del sys.modules[taken]
    for path, module in list(sys.modules.items()):
        if f"{path}.".startswith(f"{package}."):
            sys.modules[name + path.removeprefix(package)] = module
