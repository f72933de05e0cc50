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
