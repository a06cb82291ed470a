"""Three kinds of derivative that ``jax.custom_jvp`` cannot give.

Once a loop has been linearized, JAX drops the custom rules inside it, and a Hessian through
``scan`` or ``lax.map`` is then silently wrong. A primitive keeps its rule, and can be transposed
by one. These take the functions that they stand for as parameters, and carry them through every
transformation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Sequence[Array]]
Outputs = tuple[tuple[tuple[int, ...], Any], ...]  # the shape and dtype of each


def _primitive(name: str, evaluate: Function) -> Primitive:
    primitive = Primitive(name)

    def batch(args: Sequence[Array], axes: Any, *, outputs: Outputs, **params: Any) -> Any:
        size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
        params["function"] = jax.vmap(params["function"], in_axes=tuple(axes))
        if "rule" in params:
            params["rule"] = jax.vmap(params["rule"], in_axes=2 * tuple(axes))
        outputs = tuple(((size, *shape), dtype) for shape, dtype in outputs)
        return primitive.bind(*args, outputs=outputs, **params), [0] * len(outputs)

    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(
        lambda *_, outputs, **__: [jax.core.ShapedArray(*o) for o in outputs]
    )
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    batching.primitive_batchers[primitive] = batch
    return primitive


def _outputs(arrays: Sequence[Any]) -> Outputs:
    return tuple((array.shape, array.dtype) for array in arrays)


def _zeros(*_: Array, outputs: Outputs, **__: Any) -> list[Array]:
    return [jnp.zeros(*output) for output in outputs]


_ruled = _primitive("ruled", lambda *args, function, **_: function(*args))
ad.primitive_jvps[_ruled] = lambda primals, tangents, *, rule, **_: rule(
    *primals, *map(ad.instantiate_zeros, tangents)
)


def with_rule(
    function: Callable[..., Any], rule: Callable[..., Any], args: tuple, like: Any
) -> Any:
    """function(*args), shaped as ``like``, whose derivative is rule(result, args, tangents).

    Neither function may close over a tracer.
    """
    leaves, structure = jax.tree.flatten(args)
    shapes, result_structure = jax.tree.flatten(like)
    count = len(leaves)

    def flat_rule(*flat: Array) -> tuple[list[Array], list[Array]]:
        primals, tangents = (
            jax.tree.unflatten(structure, flat[:count]),
            jax.tree.unflatten(structure, flat[count:]),
        )
        result = with_rule(function, rule, primals, like)
        return jax.tree.leaves(result), jax.tree.leaves(rule(result, primals, tangents))

    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    results = _ruled.bind(
        *leaves,
        function=lambda *flat: jax.tree.leaves(function(*jax.tree.unflatten(structure, flat))),
        rule=flat_rule,
        outputs=_outputs(shapes),
    )
    return jax.tree.unflatten(result_structure, results)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float64)


_vanishing = _primitive("vanishing", _zeros)


def second_order(function: Callable[[Any], Array], tree: Any, like: Array) -> Array:
    """function(tree), known to be zero and flat: it runs only for a second derivative."""
    leaves, structure = jax.tree.flatten(tree)
    return _vanishing.bind(
        *leaves,
        function=lambda *flat: [function(jax.tree.unflatten(structure, flat))],
        outputs=_outputs([like]),
        order=2,  # derivatives below this order are zero
    )[0]


def _add_up(count: Array, *args: Array, function: Function, outputs: Outputs) -> list[Array]:
    def step(i: Array, totals: list[Array]) -> list[Array]:
        terms = function(jnp.full_like(count, i), *args)
        return [total + term for total, term in zip(totals, terms, strict=True)]

    return lax.fori_loop(0, count.max(), step, _zeros(outputs=outputs))


_summed = _primitive("summed", _add_up)


def dynamic_sum(
    function: Callable[[Array, Any], Array], count: Array, tree: Any, like: Any
) -> Array:
    """Σ function(i, tree) over i below a traced ``count``; later terms must be zero.

    Unlike a while loop, this has derivatives in reverse mode. They compute each term again.
    """
    leaves, structure = jax.tree.flatten(tree)
    return _summed.bind(
        count,
        *leaves,
        function=lambda i, *flat: [function(i, jax.tree.unflatten(structure, flat))],
        outputs=_outputs([like]),
    )[0]


# Summing, like replacing by zero, commutes with differentiation. So the rules of both primitives
# apply the same primitive to the derivative of its function.


def _of_some(function: Function, args: Sequence[Any], chosen: Sequence[int]) -> Function:
    def partial(*replacements: Array) -> Sequence[Array]:
        replaced = dict(zip(chosen, replacements, strict=True))
        return function(*(replaced.get(i, arg) for i, arg in enumerate(args)))

    return partial


def _refuse(*_: Any) -> Any:
    raise NotImplementedError(
        "A normalizer that needs a spectrum has derivatives of first and second order only. "
        "`mean` is its first derivative, and so has only a gradient."
    )


def _jvp(
    primitive: Primitive, primals: Sequence[Array], tangents: Any, *, function: Function, **kw: Any
) -> tuple[Sequence[Array], Sequence[Array]]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    count = len(primals)

    def slope(*args: Array) -> Sequence[Array]:
        point = tuple(args[i] for i in moving)
        return jax.jvp(_of_some(function, args[:count], moving), point, args[count:])[1]

    directions = [tangents[i] for i in moving]
    value = primitive.bind(*primals, function=function, **kw)
    if primitive is _vanishing:
        kw["order"] -= 1
        if kw["order"] == 0:
            final = with_rule(lambda *same: same, _refuse, tuple(primals), tuple(primals))
            return value, slope(*final, *directions)
    return value, primitive.bind(*primals, *directions, function=slope, **kw)


def _transpose(
    primitive: Primitive, cotangents: Sequence[Any], *args: Any, function: Function, **kw: Any
) -> list[Array | None]:
    count = len(args)
    linear = [i for i in range(count) if ad.is_undefined_primal(args[i])]
    known = [i for i in range(count) if i not in linear]
    outputs = _outputs([args[i].aval for i in linear])

    def transposed(*values: Array) -> Sequence[Array]:
        fixed = dict(zip(known, values, strict=False))
        partial = _of_some(function, [fixed.get(i) for i in range(count)], linear)
        return jax.vjp(partial, *_zeros(outputs=outputs))[1](list(values[len(known) :]))

    operands = [*(args[i] for i in known), *map(ad.instantiate_zeros, cotangents)]
    results = primitive.bind(*operands, function=transposed, **{**kw, "outputs": outputs})
    by_position = dict(zip(linear, results, strict=True))
    return [by_position.get(i) for i in range(count)]


for _each in (_vanishing, _summed):
    ad.primitive_jvps[_each] = functools.partial(_jvp, _each)
    ad.primitive_transposes[_each] = functools.partial(_transpose, _each)
