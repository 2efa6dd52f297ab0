import pytest
import torch

from pixelvl.utils.rounding import round_stochastically

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def list_finite_values(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def test_representable_and_non_finite_values_are_unchanged(dtype):
    values = torch.cat([list_finite_values(dtype).float(), torch.tensor([torch.inf, -torch.inf, torch.nan, 0.1])])
    actual = round_stochastically(values, dtype, "weight")
    assert actual[:-2].view(torch.int16).equal(values[:-2].to(dtype).view(torch.int16))
    assert actual[-2].isnan()


def test_result_is_one_of_the_two_neighbors(dtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(50_000, generator=generator) * torch.logspace(-9, 3, 50_000)
    grid = list_finite_values(dtype).float().unique()
    upper_index = torch.searchsorted(grid, values)
    actual = round_stochastically(values, dtype, "weight").float()
    assert ((actual == grid[upper_index]) | (actual == grid[upper_index - 1])).all()


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("start", ["one", "below_minus_one", "zero"])
def test_mean_equals_the_input(dtype, start, fraction):
    limits = torch.finfo(dtype)
    lower, spacing = {
        "one": (1.0, limits.eps),
        "below_minus_one": (-1.0, limits.eps / 2),  # the spacing halves below a power of two
        "zero": (0.0, limits.smallest_normal * limits.eps),
    }[start]
    values = torch.full((100_000,), lower + fraction * spacing, dtype=torch.float64)
    mean = round_stochastically(values, dtype, "weight").double().mean()
    assert (mean - lower) / spacing == pytest.approx(fraction, abs=0.006)  # four standard errors


def test_result_depends_only_on_values_and_name(dtype):
    values = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(0))  # more than one chunk
    global_state = torch.get_rng_state()
    expected = round_stochastically(values, dtype, "a")
    assert torch.get_rng_state().equal(global_state)
    assert round_stochastically(values.T.contiguous().T, dtype, "a").equal(expected)
    assert not round_stochastically(values, dtype, "b").equal(expected)


def test_largest_finite_value_does_not_round_up_to_infinity(dtype):
    values = torch.full((1000,), torch.finfo(dtype).max * 1.0001)
    assert (round_stochastically(values, dtype, "weight") == torch.finfo(dtype).max).all()


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalar_and_empty_tensors_keep_their_shape(dtype, shape):
    assert round_stochastically(torch.full(shape, 0.1), dtype, "weight").shape == shape
