"""What a traced program holds."""

from jax.extend.core import jaxprs_in_params


def equations(jaxpr):
    """In order, each followed by those inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)
