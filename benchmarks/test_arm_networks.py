"""Published networks at a microcontroller's size: Vela's cycles over stock's."""

import statistics

import pytest
import timm
import torch
import torch.nn.functional as F
from arm_lowering import U55, U85, lower

ESTIMATED = "estimated by Vela"
GROUPS = {
    "tuned": ("mobilenetv3_small_050", "tinynet_e", "ghostnet_050", "regnety_002"),
    "untuned": (
        *("mnasnet_small", "semnasnet_075", "spnasnet_100", "hardcorenas_a", "tinynet_d"),
        *(
            "lcnet_050",
            "mobilenetv2_035",
            "starnet_s050",
            "mobilenetv4_conv_small_035",
            "fbnetc_100",
        ),
    ),
}


def classifier(name):
    """Its weights are seeded, and its batch norms calibrated so that the input reaches the end."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10)
    images = F.interpolate(torch.rand(8, 3, 12, 12), (128, 128), mode="bilinear")
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = None
            norm.weight.data.fill_(0.5), norm.bias.data.fill_(0.5)
    with torch.no_grad():
        model.train()(images)
    image = images[:1].contiguous(memory_format=torch.channels_last)
    return model.eval().requires_grad_(False), image


def over_stock(name, target):
    model, x = classifier(name)
    stock, fixed = (lower(model, (x,), target, stock=each) for each in (True, False))
    assert fixed.delegates == stock.delegates == 1
    errors = [float((each(x) - model(x)).norm()) for each in (fixed, stock)]
    sizes = [len(each.edge.to_executorch().buffer) for each in (fixed, stock)]
    return {
        "cycles": (fixed.cycles / stock.cycles, ESTIMATED),
        "SRAM": (fixed.sram_kib / stock.sram_kib, ESTIMATED),
        "size": (sizes[0] / sizes[1], "measured"),
        "error": (errors[0] / errors[1], "measured on the TOSA reference model"),
    }


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("group", GROUPS)
def test_published_networks(group, target, figure):
    found = {name: over_stock(name, target) for name in GROUPS[group]}
    for name, ratios in found.items():
        for what, (ratio, kind) in ratios.items():
            figure(f"{target}, {name}: {what} over stock's", ratio, kind=kind)
    cycles = [ratios["cycles"][0] for ratios in found.values()]
    mean = statistics.geometric_mean(cycles)
    figure(f"{target}, {group}: geometric mean of the cycles", mean, kind=ESTIMATED)
    assert max(cycles) <= 1
