"""The engine's models as river estimators, which share its compiled kernels."""

from .garch import RecursiveGarch
from .har import HarRegressor
from .rbf import RbfNetwork
from .wavelet import WaveletRegressor

__all__ = ["HarRegressor", "RbfNetwork", "RecursiveGarch", "WaveletRegressor"]
