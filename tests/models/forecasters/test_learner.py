import pytest

from volstream.models.forecasters.har import HarInput
from volstream.models.forecasters.learner import get_prior_weights


def test_input_without_a_prior_starts_at_zero():
    weights = get_prior_weights({"MEAN_TODAY": (0.1, 0.2)}, HarInput, 1)
    assert weights[HarInput.MEAN_TODAY] == weights.sum() == 0.2


def test_prior_of_an_unknown_input_is_rejected():
    with pytest.raises(ValueError, match=r"HarInput.*MISSPELT"):
        get_prior_weights({"MISSPELT": (0.1,)}, HarInput, 0)
