"""The mathematics of the fit, over arrays in standardised units."""
