"""Rotations of loading columns, which are stored as rows."""

import numpy as np


def varimax(loadings: np.ndarray, tol: float = 1e-7, max_iter: int = 500) -> np.ndarray:
    """The orthogonal matrix R for which R @ loadings has the most varied squared loadings."""
    rotation = np.eye(len(loadings))
    if len(loadings) < 2:
        return rotation
    reached = 0.0
    for _ in range(max_iter):
        rotated = rotation @ loadings
        power = rotated * rotated
        power -= power.mean(axis=1, keepdims=True)
        left, values, right = np.linalg.svd((rotated * power) @ loadings.T)
        rotation = left @ right
        if values.sum() <= reached * (1 + tol):
            break
        reached = values.sum()
    return rotation


def joint_diagonaliser(covariances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A matrix B that makes each B C_s B' nearly diagonal, and is near the identity if many do.

    Damped quasi-Newton steps on sum_s w_s (log det diag D_s - log det D_s), with D_s = B C_s B'
    (Pham, 2001). The weights sum to one.
    """
    unmixing = identity = np.eye(covariances.shape[1])
    for _ in range(50):
        current = unmixing @ covariances @ unmixing.T
        variances = np.einsum("skk->sk", current)
        gradient = np.tensordot(weights, current / variances[:, :, None], 1) - identity
        curvature = (weights / variances.T) @ variances + 0.2
        step = (gradient.T - curvature.T * gradient) / (curvature * curvature.T - 1)
        unmixing = unmixing + step / max(1, 4 * abs(step).max()) @ unmixing
        if abs(step).max() < 5e-3:
            break
    return unmixing / np.sqrt(weights @ variances)[:, None]


def sparsest_mixture(column: np.ndarray, others: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The multiples of `others` whose addition brings most of a column within error of zero.

    Reweighted least squares under a Cauchy loss, whose width shrinks towards the errors.
    """
    multiples, mixed = np.zeros(len(others)), column
    ridge = 4 * np.eye(len(others))
    for width in np.geomspace(0.3, 0.001, 7) * np.sqrt(np.mean(column**2)):
        weighted = others / (mixed**2 + (width**2 + errors**2))
        multiples = np.linalg.solve(weighted @ others.T + ridge, -weighted @ column)
        mixed = column + multiples @ others
        if width < errors.min():
            break
    return multiples


def reflect_onto(direction: np.ndarray) -> tuple[np.ndarray, int]:
    """An orthogonal matrix whose row k is a unit vector (up to sign), and k.

    The other rows stay as near as they can to their own axes, and so keep their sparsity.
    """
    k = int(np.abs(direction).argmax())
    normal = direction / np.linalg.norm(direction)
    normal[k] += np.sign(normal[k])
    return np.eye(len(normal)) - 2 * np.outer(normal, normal) / (normal @ normal), k
