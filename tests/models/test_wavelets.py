import numpy as np
import pytest
import pywt

from volstream.models.wavelets import decompose

SERIES = np.random.default_rng(0).normal(size=400).cumsum()
parametrize_wavelets = pytest.mark.parametrize(("wavelet", "pywt_name"), [("haar", "haar"), ("la8", "sym4")])


@parametrize_wavelets
@pytest.mark.parametrize("kind", ["modwt", "atrous"])
def test_decompose_matches_convolution_with_pywavelets_filters(wavelet, pywt_name, kind):
    scaling = np.array(pywt.Wavelet(pywt_name).dec_lo) / 2**0.5
    wavelet_filter = scaling[::-1] * (-1) ** np.arange(len(scaling))
    smooth, columns = SERIES, []
    for level in range(4):
        low_pass, high_pass = (np.kron(taps, np.eye(2**level)[0]) for taps in (scaling, wavelet_filter))
        next_smooth = np.convolve(smooth, low_pass)[: len(SERIES)]
        columns.append(np.convolve(smooth, high_pass)[: len(SERIES)] if kind == "modwt" else smooth - next_smooth)
        smooth = next_smooth
    boundary, actual = 15 * (len(scaling) - 1), decompose(SERIES, wavelet, 4, kind)
    assert np.isnan(actual[:boundary]).all()
    np.testing.assert_allclose(actual[boundary:], np.column_stack([*columns, smooth])[boundary:], atol=1e-9)


@pytest.mark.parametrize("wavelet", ["haar", "la8"])
def test_atrous_components_sum_to_the_series_and_are_causal(wavelet):
    components = decompose(SERIES, wavelet)
    np.testing.assert_allclose(components[49:].sum(axis=1), SERIES[49:])
    np.testing.assert_array_equal(decompose(SERIES[:200], wavelet), components[:200])
