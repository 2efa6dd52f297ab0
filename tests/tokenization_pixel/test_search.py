import numpy as np
import pytest
import torch

import tiny
from pixelvl_core.media.image_loading import load_pixels
from pixelvl_core.media.patches import to_patches
from tokenization_pixel import PixelCodebook
from tokenization_pixel.search import distances
from tokenization_pixel.search import exact as search
from tokenization_pixel.search.projection import Projection, select_coefficients, truncate_projection
from tokenization_pixel.search.tree import tree_search


def encode_brute_force(patches, codewords):
    """Return the lowest id at the minimum distance. Every sum is an integer below 2**53, so float64 is exact."""
    patches, codewords = patches.flatten(1).double(), codewords.flatten(1).double()
    squared_distances = patches.square().sum(1, keepdim=True) - 2 * patches @ codewords.T + codewords.square().sum(1)
    return squared_distances.numpy().argmin(1).tolist()


def make_patches(kind, count, rng):
    shape = (count, 32, 32, 3)
    if kind == "smooth":
        values = np.stack([tiny.create_image(32, 32, seed) for seed in rng.integers(1 << 30, size=count)])
    elif kind == "noise":
        values = rng.integers(0, 256, shape)
    elif kind == "extremes":
        values = 255 * (rng.random(shape) < rng.choice([0, 0.001, 0.5, 0.999, 1], (count, 1, 1, 1)))
    elif kind == "flat":  # with many exact ties
        values = np.broadcast_to(rng.integers(0, 256, (count, 1, 1, 1)), shape)
    else:  # near-duplicates far from grey, whose distances float32 cannot distinguish
        values = 254 + (rng.random(shape) < 0.001)
    return torch.from_numpy(values.astype(np.uint8))


PATCH_KINDS = ["smooth", "noise", "extremes", "flat", "near_duplicates"]


@pytest.fixture(params=["torch", "compiled", "cuda"])
def encode(request, monkeypatch):
    """An encoding function for each implementation of the search."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("requires a CUDA GPU")
    monkeypatch.setattr(tree_search, "_MIN_PAIRS_FOR_TREE", 0 if request.param == "compiled" else float("inf"))
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda patches, codewords: PixelCodebook.from_codewords(codewords).to(device)(patches).tolist()


@pytest.mark.parametrize("size", [1, 33, 700])
@pytest.mark.parametrize("kind", PATCH_KINDS)
@pytest.mark.slow
def test_encode_matches_brute_force(encode, kind, size):
    rng = np.random.default_rng(size)
    codewords = make_patches(kind, size, rng)
    patches = torch.cat([*(make_patches(patch_kind, 30, rng) for patch_kind in PATCH_KINDS), codewords[:10]])
    assert encode(patches, codewords) == encode_brute_force(patches, codewords)


@pytest.mark.parametrize("supports_int8_matmul", [False, True])
def test_int8_products_are_exact_with_and_without_int8_matmul(monkeypatch, supports_int8_matmul):
    monkeypatch.setattr(distances, "supports_int8_matmul", lambda device: supports_int8_matmul)
    rng = np.random.default_rng(0)
    left, right = (distances.to_centred_int8(make_patches("extremes", count, rng).flatten(1)) for count in (20, 24))
    assert torch.equal(distances.compute_int8_products(left, right).long(), left.long() @ right.long().T)


@pytest.mark.parametrize("seed", range(4))
def test_encode_resolves_unit_differences_and_breaks_ties_by_lowest_id(encode, seed):
    """Codewords and patches form clusters, at any brightness, whose members differ by a few units."""
    rng = np.random.default_rng(seed)
    bases = torch.cat([make_patches(kind, 4, rng) for kind in PATCH_KINDS]).numpy().astype(int)

    def perturb_bases(count):
        values = bases[rng.integers(len(bases), size=count)].reshape(count, -1)
        values[np.arange(count)[:, None], rng.integers(6, size=(count, 2)) * 500] += rng.integers(-2, 3, (count, 2))
        return torch.from_numpy(values.clip(0, 255).astype(np.uint8)).view(count, 32, 32, 3)

    codewords, patches = perturb_bases(600), perturb_bases(100)
    assert encode(patches, codewords) == encode_brute_force(patches, codewords)


def test_patch_equidistant_from_two_flat_codewords_gets_lower_id(encode):
    """The lower bounds equal the true distances here, so a rounding error could prune either codeword."""
    levels = np.random.default_rng(0).permutation(np.arange(0, 256, 2))
    codewords, patches = (
        tiny.create_flat_patches((v,) * 3 for v in values) for values in (levels.tolist(), range(256))
    )
    assert encode(patches, codewords) == [int(np.abs(levels - value).argmin()) for value in range(256)]


def test_encode_matches_brute_force_across_batches(encode):
    rng = np.random.default_rng(0)
    codewords, patches = (
        make_patches("smooth", 600, rng),
        torch.cat([make_patches(kind, 20, rng) for kind in PATCH_KINDS]),
    )
    assert encode(patches.repeat(90, 1, 1, 1), codewords) == encode_brute_force(patches, codewords) * 90


def test_encode_is_exact_under_reduced_matmul_precision(encode, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    rng = np.random.default_rng(0)
    codewords, patches = (torch.cat([make_patches(kind, count, rng) for kind in PATCH_KINDS]) for count in (220, 25))
    with torch.autocast("cpu"), torch.autocast("cuda", enabled=torch.cuda.is_available()):
        codes = encode(patches, codewords)
    assert codes == encode_brute_force(patches, codewords)


def test_projected_distance_is_tight_lower_bound():
    vectors = make_patches("smooth", 300, np.random.default_rng(0)).flatten(1)
    projected = Projection(select_coefficients(vectors, 64))(vectors)
    ratio = torch.pdist(projected) / torch.pdist(vectors.double())
    assert ratio.max() <= 1 + 1e-9
    assert ratio.median() > 0.9
    assert (torch.pdist(truncate_projection(projected, 16)) <= torch.pdist(projected) + 1e-9).all()


@pytest.mark.parametrize("count", [5, 200, 3072])
def test_projection_is_orthonormal_to_float64_precision(count):
    vectors = torch.cat([make_patches(kind, 8, np.random.default_rng(0)) for kind in PATCH_KINDS]).flatten(1)
    projection = Projection(torch.randperm(3072, generator=torch.Generator().manual_seed(0))[:count])
    basis, values = projection.compute_basis(), vectors.double() - 128
    torch.testing.assert_close(basis[:200] @ basis.T, torch.eye(count).double()[:200], atol=1e-12, rtol=0)
    residual_norms = (values - values @ basis.T @ basis).norm(dim=1, keepdim=True)
    torch.testing.assert_close(projection(vectors), torch.cat([values @ basis.T, residual_norms], 1), atol=2e-3, rtol=0)


def test_smooth_patches_do_not_fall_back_to_brute_force(encode, monkeypatch):
    monkeypatch.delattr(search.CodeSearch, "_search_brute_force")
    crops = [to_patches(load_pixels(tiny.create_image(64, 64, seed))).flatten(0, 1) for seed in range(760)]
    codewords, patches = torch.cat(crops[:750]), torch.cat(crops[750:])
    assert encode(patches, codewords) == encode_brute_force(patches, codewords)


def test_tree_is_built_only_after_workload_threshold(monkeypatch):
    monkeypatch.setattr(tree_search, "_MIN_PAIRS_FOR_TREE", 1000)
    codebook = PixelCodebook.from_codewords(make_patches("smooth", 100, np.random.default_rng(0)))
    first = codebook.encode(tiny.create_image(96, 64))
    assert "tree" not in vars(codebook._get_search())
    assert torch.equal(codebook.encode(tiny.create_image(96, 64)), first)
    assert "tree" in vars(codebook._get_search())
