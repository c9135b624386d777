"""The compiler's simplifications preserve NaN, infinities and the sign of zero."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_catpol.compiler import compile_cpu_program, compile_kernel, fold_zeros
from mjx_catpol.compiler.cpu.program import build_tape

pytestmark = pytest.mark.filterwarnings("error:the .* kernel is replaced")

# Sums, products and quotients of powers of two are exact, so results can be compared as bits.
NUMBERS = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, -0.5], np.float32)
X, Y = np.array(list(itertools.product(NUMBERS, repeat=2))).T
COMPARISONS = [jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.equal, jnp.not_equal]
OPERATIONS = [
    *(lambda a, b, compare=compare: compare(a, b).astype(a.dtype) for compare in COMPARISONS),
    *(lambda a, b, compare=compare: jnp.where(~compare(a, b), a, b) for compare in COMPARISONS),
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.minimum,
    jnp.maximum,
    lambda a, b: -a,
    lambda a, b: jnp.abs(a),
    lambda a, b: jnp.sign(a),
    lambda a, b: jnp.clip(a, -1, 1),
    lambda a, b: jnp.nan_to_num(a, posinf=4, neginf=-4),
    lambda a, b: jnp.where(jnp.isfinite(a) | jnp.isnan(b), a, b),
    lambda a, b: jnp.where(a, a, b),
    lambda a, b: jnp.stack([a, b]).max(0) + 0,  # XLA's reduction returns either zero.
    lambda a, b: jnp.stack([a, b]).argmin(0).astype(a.dtype),
    lambda a, b: jnp.sign(a) / jnp.sign(b),
]


def run_on_tape(function):
    build_tape(jax.make_jaxpr(function)(X[0], Y[0]))  # Raises if there is no tape.
    return compile_cpu_program(function)(X, Y)


def run_in_kernel(function, target="host"):
    return jax.vmap(compile_kernel(function, name="test", target=target))(X, Y).T


@pytest.fixture(params=["tape", "host", pytest.param("cuda", marks=pytest.mark.gpu)])
def run_compiled(request):
    return run_on_tape if request.param == "tape" else lambda f: run_in_kernel(f, request.param)


def assert_matches_eager_jax(function, run_compiled, compares_signs=True):
    actual, expected = np.asarray(run_compiled(function)), np.asarray(function(X, Y))
    np.testing.assert_array_equal(actual, expected)
    if compares_signs:
        np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (actual, expected)))


def make_operands(x, y):
    return [x, y, -x, *(jnp.full_like(x, number) for number in NUMBERS)]


def test_each_operation_matches_jax_on_variables_and_constants(run_compiled):
    def apply_operations(x, y):
        operands = jnp.stack(make_operands(x, y))
        pairs = jnp.broadcast_arrays(operands[:, None], operands)
        return jnp.concatenate([operation(*pairs) for operation in OPERATIONS]).reshape(
            -1, *x.shape
        )

    assert_matches_eager_jax(apply_operations, run_compiled)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 9))]
)
def test_random_expressions_match_jax(seed, run_compiled):
    def evaluate_expressions(x, y):
        rng, values = np.random.default_rng(seed), jnp.stack(make_operands(x, y) * 2)
        results = []
        for index in rng.permutation(2 * len(OPERATIONS)):
            a, b = (values[rng.integers(len(values), size=len(values))] for _ in range(2))
            results.append(OPERATIONS[index % len(OPERATIONS)](a, b))
            if index % 8 == 0:  # Deep expressions are mostly NaN.
                values = jnp.concatenate([jnp.stack(make_operands(x, y)), results[-1][::2]])
        return jnp.concatenate(results)

    assert_matches_eager_jax(evaluate_expressions, run_compiled)


def test_fold_zeros_keeps_comparisons_exact(run_compiled):
    @fold_zeros()
    def compare_operands(x, y):
        functions = [*COMPARISONS, jnp.minimum, jnp.maximum]
        pairs = [(x, y), (x, x), (x, 0.0), (0.0, x), (x, np.inf), (np.nan, x)]
        return jnp.stack([f(*pair).astype(float) for f in functions for pair in pairs])

    assert_matches_eager_jax(compare_operands, run_compiled, compares_signs=False)


def test_fold_zeros_applies_only_inside_its_scope(run_compiled):
    @jax.jit
    def compute_zeros(x):
        return jnp.stack([0 * x, 0 / x, x - x])

    def compute_both(x, y):
        return jnp.concatenate([fold_zeros()(compute_zeros)(x), compute_zeros(x)])

    folded, exact = np.split(np.asarray(run_compiled(compute_both)), 2)
    np.testing.assert_array_equal(folded, 0)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(exact, [0 * X, 0 / X, X - X])
