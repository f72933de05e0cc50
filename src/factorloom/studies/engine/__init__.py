"""The mathematics of the fit, over arrays in standardised units.

Equation numbers are those of docs/studies-model.md. In the order of a fit:

    data, least_squares             residuals from the study means and covariates, standardised
    solve                           the whole fit, from `Data` to `Solution`
    start                           new loading columns, from singular vectors
    search                          the search over ranks
    em                              one EM step, and its iteration with SQUAREM
    e_step                          the factors' posterior, and the response of incomplete entries
    variational, point_estimates    the M-steps and the objective of each kind of inference
    state, priors                   the parameters, and their priors
"""
