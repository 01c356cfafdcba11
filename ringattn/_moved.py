"""Keep old pickles loadable: a pickle names the module that defined each class and function."""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Old module -> old name -> where it is now. A package that is gone is listed too, for its modules' sake.
MOVED: dict[str, dict[str, str]] = {
    "ringattn.frontend": {},
    "ringattn.frontend.function": {"attention": "ringattn:attention"},
    "ringattn.frontend.explain": {
        "explain": "ringattn:explain",
        "list_kernels": "ringattn:list_kernels",
        "KernelFit": "ringattn.api.explain:KernelFit",
    },
    "ringattn.integrations.transformers.handle": {
        "TransformersHandle": "ringattn.integrations.transformers.model:TransformersModel"
    },
}


class _MovedModule(ModuleType):
    """Imports on first use, since some of the names need an optional package."""

    def __getattr__(self, name: str) -> Any:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(MOVED[self.__name__][name])


sys.modules.update({name: _MovedModule(name) for name in MOVED})
