"""Time per node to build, differentiate and run a chain, which must not grow with its length."""

import time

import numpy as np
from harness import describe_machine

import stampflow.graph as sg


def measure(length):
    marks = [time.perf_counter()]
    x = y = sg.variable("x", (2,), "float64")
    for i in range(length):
        y = sg.tanh(y) if i % 2 else y + x
    marks.append(time.perf_counter())
    both = sg.group(y, sg.grad(y, x))
    marks.append(time.perf_counter())
    outputs = both.simple_bind("null", backend="numpy", x=[0.1, 0.2]).forward()
    marks.append(time.perf_counter())
    slope = 1 - outputs[0] ** 2  # At the fixed point of y = tanh(y + x).
    np.testing.assert_allclose(outputs[1], slope / (1 - slope))
    build, differentiate, run = 1e6 * np.diff(marks) / length
    print(
        f"{length:>7} nodes: {build:.0f} us per node to build, {differentiate:.0f} to "
        f"differentiate, {run:.0f} to bind and run; {marks[-1] - marks[0]:.1f} s in all"
    )


if __name__ == "__main__":
    describe_machine("numpy")
    for length in (1_000, 10_000, 100_000):
        measure(length)
