"""Compilation with numba, and the typed state records that kernels operate on."""
