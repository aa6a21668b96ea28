"""Runs a transformers model's attention, and keeps its KV cache, on an attnd server.

The modules of this package use these terms:

- A *pass* is a forward pass.
- A *row* is one sequence of a padded batch, and a *column* is a token index in that batch. Columns
  include padding, which the server never stores.
- A *non-padding mask* is a boolean [rows, columns] tensor that is False for padding.
"""

from attnd.transformers._attach import attach, detach
from attnd.transformers._prefix_sharing import PrefixCacheWarning

__all__ = ["PrefixCacheWarning", "attach", "detach"]
