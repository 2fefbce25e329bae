"""Bayesian clustering of count and binary data: EM, MCMC and the choice of K.

The public names are listed in __init__.pyi. They load on first use, so that importing urnmix is
instant and EM never imports PyMC.
"""

import sys
from types import ModuleType

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `report` would otherwise hide the function `report`.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
