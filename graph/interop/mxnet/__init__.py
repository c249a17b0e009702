"""Reading MXNet's symbols and parameters, without MXNet.

Importing this package registers its translations, and lets `load` and `from_json` read its JSON.
"""

from . import arithmetic, importer, layers, losses, tensors
from .params import load_params

__all__ = ["arithmetic", "importer", "layers", "load_params", "losses", "tensors"]
