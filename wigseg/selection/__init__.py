"""Promptable segmentation by box, points or phrase, and corrections. See docs/selecting.md.

Importing this package or its `selection` module needs neither torch nor the extra 'select'.
"""

from wigseg.selection.corrections import Correction
from wigseg.selection.prompt import Prompt

__all__ = ["Correction", "Prompt"]
