"""Every allowance for the numbers that a command prints has a bound."""

import random

import pytest
from made import rules

from compile_gate.checks.shared import printed_numbers
from compile_gate.engine.commands.printed import Printed

RULE = rules().numerics


@pytest.fixture
def read(tmp_path):
    def values(**series):
        lines = (f"{name}={word}" for name, words in series.items() for word in words.split())
        (tmp_path / "stdout").write_text("\n".join(lines))
        return Printed(tmp_path).values({name: rf"{name}=(\S+)" for name in series}, 0)

    return values


def differing(ours, theirs, dtype="float32", noise=None):
    return printed_numbers.differing_names(printed_numbers.compare(ours, theirs, dtype, RULE, noise))


def noisy(seed, scale=1.0, count=5):
    generator = random.Random(seed)
    return " ".join(f"{scale * generator.gauss(1, 0.02):.4f}" for _ in range(count))


@pytest.mark.parametrize(
    ("compiled", "eager"),
    [
        ("0.0 0.0", "0.0684223 0.0394295"),
        ("0.0684223 0.0394295", "0.0 0.0"),
        ("0.0", "0.1"),
        ("0.5", "0.53125"),
        ("2e-05", "1e-05"),
        ("1e+03", "1499.5"),
        ("2.5 0.0", "2.5 0.0123"),
        ("1e9 4.6000 4.4000", "1e9 2.3000 2.2000"),
    ],
)
def test_neither_a_short_number_nor_a_placeholder_excuses_a_fault(read, compiled, eager):
    assert differing(read(loss=compiled), read(loss=eager)) == {"loss"}


@pytest.mark.parametrize(
    ("compiled", "eager"),
    [
        ("0.0 0.0", "0.0 0.0"),
        ("0.5", "0.50000006"),
        ("9.99", "10.0"),
        ("1", "0.99"),
        ("2.30 0.40 0.01", "2.30 0.40 0.00"),
        ("1.5 3.1e-14 2.2e-14", "1.5 1.7e-14 0.0"),
    ],
)
def test_a_last_digit_and_rounding_near_zero_are_excused(read, compiled, eager):
    assert not differing(read(loss=compiled), read(loss=eager))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(("last", "names"), [("2.1000", set()), ("2.3000", {"loss"})])
def test_the_tolerance_stops_growing(read, dtype, last, names):
    same = "2.0000 " * 30_000
    assert differing(read(loss=same + last), read(loss=same + "2.0000"), dtype) == names


@pytest.mark.parametrize("count", [1, 2, 5, 50])
@pytest.mark.parametrize(("scale", "names"), [(1, set()), (100, {"loss"})])
def test_noise_in_eager_excuses_only_noise(read, count, scale, names):
    first, second = read(loss=noisy(1, count=count)), read(loss=noisy(2, count=count))
    noise = printed_numbers.noise_of_eager(first, second, "float32", RULE)
    assert differing(read(loss=noisy(3, scale, count)), first, noise=noise) == names


def test_the_noise_of_one_name_excuses_no_other(read):
    first, second = read(loss="1.000", speed="10.0"), read(loss="1.000", speed="90.0")
    noise = printed_numbers.noise_of_eager(first, second, "float32", RULE)
    assert differing(read(loss="1.050", speed="50.0"), first, noise=noise) == {"loss"}


@pytest.mark.parametrize(("scale", "names"), [(1.5, set()), (100, {"loss"}), (0, {"loss"})])
def test_other_random_numbers_excuse_no_other_order_of_magnitude(read, scale, names):
    compiled, eager = read(loss=noisy(1, scale)), read(loss=noisy(2))
    assert differing(compiled, eager, noise=printed_numbers.noise_of_other_draws(compiled, eager, {})) == names


@pytest.mark.parametrize(
    ("printed", "resolution"), [("0.0 0.0", 0), ("2.3026 0.0100", 1e-4), ("1.23e+03 1.2 1.13", 0.12), ("0.1", 0.01)]
)
def test_a_baseline_holds_a_bounded_resolution(read, printed, resolution):
    (sketch,) = printed_numbers.outputs(read(loss=printed), "float32").sketches
    assert sketch.resolution == pytest.approx(resolution)


@pytest.mark.slow
def test_a_fault_fails_a_script_that_is_not_seeded(project):
    project.write(
        "train.py",
        """
        import random, torch
        f = torch.compile(lambda x: x * (100 if torch.compiler.is_compiling() else 1), backend="eager")
        for step in range(8):
            print(f"loss={f(torch.tensor(random.SystemRandom().uniform(0.95, 1.05))).item():.4f}")
        """,
    )
    project.write(
        "compile-gate.toml", '[[commands]]\nname = "train"\nrun = ["python", "train.py"]\nvalues = {loss = "=(.+)"}'
    )
    run = project.gate("refresh", "--only", "numerics")
    assert run.failed("train") == {"numerics"}, run.output
