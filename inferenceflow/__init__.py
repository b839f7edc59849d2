"""InferenceFlow. `inferenceflow.map` asks one question of every row of a table.

Every command imports this package, so the public names load only when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferenceflow.client.errors import ClientError as ClientError
    from inferenceflow.client.mapping import map as map
else:
    _MODULES = {"ClientError": "inferenceflow.client.errors", "map": "inferenceflow.client.mapping"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__():
        return sorted({*globals(), *_MODULES})
