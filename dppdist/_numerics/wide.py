"""Non-negative numbers beyond the range of a float."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_MAX_EXPONENT = 600.0


class Wide(NamedTuple):
    """mantissa · exp(log_scale), where only the mantissa has derivatives.

    Unlike a logarithm, this keeps the derivative of a number that is zero.
    """

    mantissa: Array
    log_scale: Array

    @staticmethod
    def of(x: Array) -> "Wide":
        scale = lax.stop_gradient(jnp.where(x > 0, x, 1.0))
        return Wide(x / scale, jnp.log(scale))

    @staticmethod
    def exp(x: Array) -> "Wide":
        zero = x == -jnp.inf
        x = jnp.where(zero, 0.0, x)
        scale = lax.stop_gradient(x)
        return Wide(jnp.where(zero, 0.0, jnp.exp(x - scale)), scale)

    def log(self) -> Array:
        zero = self.mantissa == 0
        return jnp.where(
            zero, -jnp.inf, jnp.log(jnp.where(zero, 1.0, self.mantissa)) + self.log_scale
        )

    def value(self) -> Array:
        # The cap acts only on the scale of a zero, and keeps 0 · inf out.
        return self.mantissa * jnp.exp(jnp.minimum(self.log_scale, _MAX_EXPONENT))

    def times(self, other: "Wide") -> "Wide":
        return Wide(self.mantissa * other.mantissa, self.log_scale + other.log_scale)

    def over(self, other: "Wide", usable: Array) -> "Wide":
        """The quotient where ``usable``, and zero elsewhere."""
        quotient = self.mantissa / jnp.where(usable, other.mantissa, 1.0)
        scale = self.log_scale - other.log_scale
        return Wide(jnp.where(usable, quotient, 0.0), jnp.where(usable, scale, 0.0))

    def shifted(self, count: Array) -> "Wide":
        """A vector without its first ``count`` entries, filled up with zeros."""
        places = count + jnp.arange(len(self.mantissa))
        return Wide(*(part.at[places].get(mode="fill", fill_value=0) for part in self))

    def total(self) -> "Wide":
        """The sum over the last axis, which is kept."""
        scale = lax.stop_gradient(self.log()).max(-1, keepdims=True)
        scale = jnp.where(jnp.isfinite(scale), scale, 0.0)
        terms = Wide(self.mantissa, self.log_scale - scale).value()
        return Wide(terms.sum(-1, keepdims=True), scale)
