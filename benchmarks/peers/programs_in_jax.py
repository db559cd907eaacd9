"""Times the functions of workloads/programs.cpp under jax.jit: programs_in_jax.py NAME..."""

import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import workloads as w
from workloads import Array

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)

CHAINS: dict[str, Callable[[Array], Array]] = {
    "mish": lambda x: x * jnp.tanh(jax.nn.softplus(x)),
    "gelu": lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
    "built_in_gelu": jax.nn.gelu,
    "log_density": lambda x: (-0.5 * ((x - 0.3) / 1.7) ** 2 - 1.4496).sum(),
}


def orbit(p: Array, steps: int) -> Array:
    def slope(x: Array, y: Array) -> Array:
        return p[0] * x - p[1] * x * y, p[2] * x * y - p[3] * y

    def step(state: Array, _: None) -> Array:
        (x, y), h = state, 0.02
        a, b = slope(x, y)
        c, d = slope(x + h / 2 * a, y + h / 2 * b)
        e, f = slope(x + h / 2 * c, y + h / 2 * d)
        g, k = slope(x + h * e, y + h * f)
        state = x + h / 6 * (a + 2 * c + 2 * e + g), y + h / 6 * (b + 2 * d + 2 * f + k)
        return state, jnp.stack(state)

    return jax.lax.scan(step, (jnp.float64(2), jnp.float64(1)), length=steps)[1].ravel()


def pendulum(c: Array) -> Array:
    def step(state: Array, now: Array) -> Array:
        torque = c[2] * jnp.cos(c[3] * now) - c[0] * jnp.sin(state[0]) - c[1] * state[1]
        return state + 0.01 * jnp.stack([state[1], torque]), None

    return (jax.lax.scan(step, jnp.array([1.0, 0.0]), 0.01 * jnp.arange(1000))[0] ** 2).sum()


def n_body(places: Array) -> Array:
    def step(state: Array, _: None) -> Array:
        x, v = state
        apart = x[None] - x[:, None]
        v = v + 0.01 * (apart * jax.lax.rsqrt((apart**2).sum(2, keepdims=True) + 0.1) ** 3).sum(1)
        return (x + 0.01 * v, v), None

    return (jax.lax.scan(step, (places, jnp.zeros_like(places)), length=20)[0][0] ** 2).sum()


def kalman(transition: Array) -> Array:
    identity = jnp.eye(len(transition))

    def step(state: Array, measured: Array) -> Array:
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + 0.01 * identity
        error, variance = measured - mean[0], covariance[0, 0] + 0.1
        gain = covariance[0] / variance
        return (mean + gain * error, covariance - gain[:, None] * covariance[0]), jnp.log(
            variance
        ) + error**2 / variance

    return jax.lax.scan(step, (jnp.zeros(len(transition)), identity), jnp.sin(0.1 * jnp.arange(100)))[1].sum()


def with_gradient(chain: Callable[[Array], Array], x: Array) -> Array:
    y, pull_back = jax.vjp(chain, x)
    return y, pull_back(x if y.ndim else jnp.ones_like(y))


def program(name: str) -> tuple[Callable[[Array], Array], Array]:
    rates = np.array([1.01, 0.4, 0.1, 0.4])
    if name == "ode_jacobian":
        return jax.jacfwd(partial(orbit, steps=500)), rates
    if name.startswith("ode"):
        return jax.grad(lambda p: ((orbit(p, 500 if name == "ode_gradient" else 13_500) - 1) ** 2).sum()), rates
    if name == "pendulum":
        return jax.grad(pendulum), rates
    family, number = name.rsplit("_", 1)
    size = int(number)
    if family == "n_body":
        return jax.grad(n_body), rng.standard_normal((size, 3))
    if family == "kalman":
        return jax.grad(kalman), 0.9 * np.eye(size) + 0.01
    chain = CHAINS[family.removesuffix("_backward")]
    return partial(with_gradient, chain) if "backward" in family else chain, rng.standard_normal(size, np.float32)


def run(name: str) -> None:
    function, values = program(name)
    compiled, x = jax.jit(function), jnp.asarray(values)
    jax.block_until_ready(compiled(x))
    start = time.perf_counter()
    jax.block_until_ready(compiled(x))
    calls = 1 + int(0.03 / (time.perf_counter() - start))

    def run_round() -> None:
        for _ in range(calls):
            jax.block_until_ready(compiled(x))

    w.report("jax-jit", name, run_round, calls)


if __name__ == "__main__":
    for workload in sys.argv[1:]:
        run(workload)
