"""The matrix operations that dominate the cost of a probe. A tensor may be a stack of matrices."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import get_lapack_funcs
from threadpoolctl import ThreadpoolController

from yeasayer.core.arrays import Floats
from yeasayer.probes.namespace import get_namespace, is_tensor

Matmul = Callable[[Floats], Floats]

# For a smaller matrix, importing torch or repacking the matrix costs more than it saves.
_MIN_TORCH_ELEMENTS = 200_000
_AVX512_ARCHITECTURES = ("SkylakeX", "Cooperlake", "SapphireRapids")
_EXPECTED_FIT_COUNT = 64
_GRAM_BLOCK_SIZE = 192


def build_matmul(matrix: Floats) -> Matmul:
    """Return a function that computes `rows @ matrix`.

    On the CPU it uses one thread, because each core probes a different location.
    """
    return _build_onednn_matmul(matrix) if _can_use_onednn(matrix) else lambda rows: rows @ matrix


def compute_gram(matrix: Floats) -> Floats:
    """Compute `matrix @ matrix.T`."""
    if not _can_use_onednn(matrix):
        return build_matmul(matrix.mT)(matrix)
    # oneDNN has no symmetric product, so compute the lower triangle in blocks and transpose it.
    matrix, gram = np.ascontiguousarray(matrix), np.empty((len(matrix),) * 2, matrix.dtype)
    for start in range(0, len(matrix), _GRAM_BLOCK_SIZE):
        block = slice(start, start + _GRAM_BLOCK_SIZE)
        gram[start:, block] = lower = _build_onednn_matmul(matrix[block].T)(matrix[start:])
        gram[block, block.stop :] = lower[_GRAM_BLOCK_SIZE:].T
    return gram


def invert_cholesky_factor(matrix: Floats) -> Floats:
    """Return the inverse of the lower Cholesky factor of `matrix`, which may be overwritten."""
    if is_tensor(matrix):
        xp = get_namespace(matrix)
        lower, statuses = xp.linalg.cholesky_ex(matrix)
        identity = xp.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        inverse: Floats = xp.linalg.solve_triangular(lower, identity, upper=False)
        status = int(statuses.max())
    else:
        factorize, invert = get_lapack_funcs(("potrf", "trtri"), (matrix,))
        lower, status = factorize(matrix.T, lower=True, overwrite_a=True)
        inverse = invert(lower, lower=True, overwrite_c=True)[0]
    if status:
        raise ArithmeticError(f"Cholesky factorization of a probe's Hessian failed: info={status}.")
    return inverse


def _can_use_onednn(matrix: Floats) -> bool:
    if is_tensor(matrix) or matrix.size < _MIN_TORCH_ELEMENTS or matrix.dtype != np.float32:
        return False
    if not _has_unused_avx512():
        return False
    from yeasayer.kernels import onednn

    return onednn.IS_FASTER


@cache
def _has_unused_avx512() -> bool:
    """Return True if the processor has AVX-512 and OpenBLAS uses slower kernels.

    oneDNN is then twice as fast. Otherwise it saves less time than importing torch takes.
    """
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    libraries = ThreadpoolController().select(internal_api="openblas").info()
    return "X86_V4" in [*extensions.get("baseline", ()), *extensions.get("found", ())] and any(
        library["architecture"] not in _AVX512_ARCHITECTURES for library in libraries
    )


def _build_onednn_matmul(matrix: Floats) -> Matmul:
    import torch

    from yeasayer.kernels import onednn

    # torch sets the OpenMP thread count at its first use in a thread, which would reset the limit.
    torch.get_num_threads()
    with _get_openmp_controller().limit(limits=1):
        weight = onednn.pack_weight(torch.from_numpy(matrix.T), _EXPECTED_FIT_COUNT)

    def multiply(rows: Floats) -> Floats:
        with _get_openmp_controller().limit(limits=1):
            return onednn.compute_linear(weight, None, torch.from_numpy(rows)).numpy()

    return multiply


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
