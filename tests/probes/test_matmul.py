import numpy as np
import pytest

from yeasayer.probes import matmul


@pytest.mark.usefixtures("matmul_backend")
@pytest.mark.parametrize("shape", [(450, 500), (100, 2100), (30, 40)])
def test_gram_and_matmul_match_float64_product(shape):
    matrix = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    for operand in (matrix, np.asfortranarray(matrix)):
        expected = operand.astype(np.float64) @ operand.T
        np.testing.assert_allclose(matmul.compute_gram(operand), expected, atol=1e-3, rtol=1e-5)
        np.testing.assert_allclose(
            matmul.build_matmul(operand.T)(operand), expected, atol=1e-3, rtol=1e-5
        )
