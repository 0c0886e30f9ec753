"""The ensemble: pending training samples, the weights of the base models, and the attribution of changes."""
