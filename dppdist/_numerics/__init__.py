"""Linear algebra and polynomials on plain arrays. Nothing here knows of NumPyro."""
