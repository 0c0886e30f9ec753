"""Multiplicative corrections of the ensemble forecast. No base model depends on them, so they can expire."""
