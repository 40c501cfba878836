"""What a flip costs, by Vela's estimate for the whole delegate, stock beside fixed."""

import functools
import itertools
import math

import pytest
import torch
from arm_lowering import (
    FP,
    U55,
    U65,
    U85,
    Calls,
    Lowered,
    between_convolutions,
    conv,
    lower,
    make_quantizer,
    quantize,
    recording_tosa,
)
from arm_models import (
    CrossScanBlock,
    mobilenet_with_bgr_input,
    mobilenet_with_flip_averaging,
    random_model,
)
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.exir import to_edge_transform_and_lower

from arm_flip import EthosUPartitioner


@functools.cache
def cycles_between_convolutions(target, dims, *, stock):
    torch.manual_seed(0)
    model = between_convolutions(lambda x: x.flip(dims) if dims else x, channels=32, kernel=1)
    lowered = lower(model, (torch.randn(1, 32, 56, 56),), target, stock=stock)
    assert lowered.is_whole
    return lowered.cycles


@pytest.mark.parametrize(
    ("target", "dims", "share"),
    [
        (U55, (1,), 0),
        (U55, (2,), 0.5),
        (U85, (1,), 0),
        (U85, (2,), 0.25),
        (U85, (3,), 0.25),
        (U85, (2, 3), 0.5),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_a_flip_between_convolutions_costs_a_share_of_stocks(target, dims, share):
    without = cycles_between_convolutions(target, (), stock=True)
    stock, fixed = (cycles_between_convolutions(target, dims, stock=s) for s in (True, False))
    assert stock > without
    assert fixed - without <= share * (stock - without)


# Each is a function of `m.a` and `m.b`, two convolutions, of a tensor, and of the flip.
NEIGHBOURS = {
    "bare": lambda m, x, flip: flip(x),
    "before a layer": lambda m, x, flip: m.a(flip(x)),
    "after a layer": lambda m, x, flip: flip(m.a(x).relu()),
    "between layers": lambda m, x, flip: m.b(flip(m.a(x))),
    "residual": lambda m, x, flip: m.b((y := m.a(x)) + flip(y).sigmoid()),
    "concat": lambda m, x, flip: m.b(torch.cat([y := m.a(x), flip(y)], 3)),
    "also an output": lambda m, x, flip: (y := flip(m.a(x)), m.b(y)),
    "transposed": lambda m, x, flip: m.b(flip(m.a(x)).transpose(2, 3)),
}


def with_any_sram(program, partitioner):
    partitioner[0].max_sram_growth = math.inf
    return to_edge_transform_and_lower(program, partitioner=partitioner)


def stock_and_fixed(model, x, target, **options):
    """Both lowerings of one quantized model, which must agree bit for bit."""
    quantized = quantize(model, (x,), make_quantizer(target, stock=True))
    stock, fixed = (
        lower(quantized, (x,), target, stock=s, quantizer=None, **options) for s in (True, False)
    )
    torch.testing.assert_close(fixed(x), stock(x), atol=0, rtol=0)
    return stock, fixed


def among(neighbours, shape, dims):
    torch.manual_seed(0)
    a, b = (conv(shape[1], shape[1]) for _ in range(2))
    function = functools.partial(NEIGHBOURS[neighbours], flip=lambda x: x.flip(dims))
    return Calls(function, a=a, b=b), torch.randn(shape)


@pytest.mark.parametrize("neighbours", ["bare", "before a layer", "after a layer"])
@pytest.mark.sample(1)
def test_nhwc_is_not_chosen_where_it_loses(neighbours):
    stock, fixed = stock_and_fixed(*among(neighbours, (1, 3, 64, 64), [3]), U85)
    assert fixed.cycles <= stock.cycles


@pytest.mark.parametrize("neighbours", ["residual", "concat", "transposed"])
@pytest.mark.sample(1)
def test_the_operators_around_a_flip_change_layout_with_it(neighbours):
    stock, fixed = stock_and_fixed(
        *among(neighbours, (1, 16, 12, 10), [2]), U55, using=with_any_sram
    )
    assert fixed.tosa_operators["TRANSPOSE"] <= stock.tosa_operators["TRANSPOSE"] - 1
    assert fixed.cycles < stock.cycles


def test_without_vela_the_form_with_the_fewest_moves_wins():
    model, x = among("residual", (1, 8, 6, 10), [2, 3])
    stock, fixed = (lower(model, (x,), FP, stock=stock) for stock in (True, False))
    assert (stock.tosa_operators["TRANSPOSE"], fixed.tosa_operators["TRANSPOSE"]) == (4, 2)
    fixed.assert_matches(x)


def test_the_cost_model_follows_the_users_vela_configuration(tmp_path):
    ini = tmp_path / "board.ini"
    ini.write_text("[Memory_Mode.Board]\ninherit=Memory_Mode.Sram_Only\n")
    flags = ["--optimise Size", "--config=Arm/vela.ini"]
    spec = EthosUCompileSpec(U55, memory_mode="Board", extra_flags=flags, config_ini=str(ini))
    model, x = among("between layers", (1, 8, 6, 10), [3])
    program = torch.export.export(quantize(model, (x,), make_quantizer(U55)), (x,))
    with recording_tosa() as tosa:
        edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
    lowered = Lowered(model, edge, [], tosa, None, None)
    assert lowered.is_whole
    assert lowered.tosa_operators["TRANSPOSE"] == 2


def sweep_cases():
    axes = itertools.cycle([[3], [2], [2, 3]])
    for target, shape in [
        (U85, (1, 3, 96, 128)),
        (U55, (1, 24, 28, 30)),
        (U85, (2, 8, 17, 9)),
        (U65, (1, 128, 7, 7)),
    ]:
        for neighbours in NEIGHBOURS:
            # On U55 and U65, a flip of the height is the only spatial one that stock delegates.
            yield target, shape, neighbours, next(axes) if target == U85 else [2]


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "shape", "neighbours", "dims"), list(sweep_cases()), ids=str)
def test_the_cost_model_agrees_with_vela(target, shape, neighbours, dims, capfd):
    """The saving that the sketches promise is the saving in the whole delegate."""
    stock, fixed = stock_and_fixed(*among(neighbours, shape, dims), target)
    promised = [finding.cycles for finding in fixed.findings if finding.cycles]
    saved = stock.cycles - fixed.cycles
    with capfd.disabled():
        print(
            f"\n{target} {shape} {neighbours} {dims}: cycles {stock.cycles:,} -> {fixed.cycles:,}, "
            f"saved {saved:,}, promised {sum(promised):,.0f}; "
            f"SRAM {stock.sram_kib:.1f} -> {fixed.sram_kib:.1f} KiB"
        )
    assert stock.is_whole
    assert fixed.is_whole
    assert fixed.cycles <= 1.02 * stock.cycles
    assert fixed.sram_kib <= 1.1 * stock.sram_kib
    agrees = abs(saved - sum(promised)) <= 0.03 * stock.cycles
    if not agrees and (target, neighbours) == (U55, "also an output"):
        pytest.xfail("A known limit of the findings' cycles: see docs/figures/arm-flip.md.")
    assert agrees


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_lower_as_well_as_with_stock_or_better(seed):
    model, target = random_model(seed), [U85, U55, FP][seed % 3]
    x = torch.randn(1 + seed % 2, 4, 4, 4)
    if target == FP:
        torch.testing.assert_close(lower(model, (x,), FP)(x), model(x), atol=1e-4, rtol=1e-4)
        return
    stock, fixed = stock_and_fixed(model, x, target)
    assert "aten.flip.default" not in fixed.cpu_operators or not stock.delegates
    if stock.is_whole and fixed.delegates:
        assert fixed.is_whole
        assert fixed.cycles <= 1.02 * stock.cycles


WHOLE_MODELS = {
    "BGR MobileNetV2": (mobilenet_with_bgr_input, (1, 3, 224, 224)),
    "flip-averaging MobileNetV2": (mobilenet_with_flip_averaging, (1, 3, 224, 224)),
    "cross-scan block": (lambda x: CrossScanBlock(x.shape[1]).eval(), (1, 32, 28, 28)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_a_whole_model_is_one_delegate(name, target, capfd):
    build, shape = WHOLE_MODELS[name]
    torch.manual_seed(0)
    x = torch.rand(shape)
    lowered = lower(build(x), (x,), target)
    actual, expected = lowered(x), lowered.reference(x).detach()
    error = float((actual - expected).norm() / expected.norm())
    with capfd.disabled():
        print(
            f"\n{target} {name}: {lowered.cycles:,} cycles, SRAM {lowered.sram_kib:.0f} KiB, "
            f"relative error {error:.4f}"
        )
    assert lowered.is_whole
    # The two round differently, and a deep network with random weights amplifies that.
    other = lowered.reference(torch.rand(shape)).detach()
    assert error < min(0.1, float((other - expected).norm() / expected.norm()) / 2)
