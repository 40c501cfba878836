"""Real models, in small configurations with seeded weights."""

import runpy
import sys
from pathlib import Path

import coremltools as ct
import kornia
import pytest
import torch
from coreml_lowering import FP32, Model, assert_delegated, export, lower, stock_fails
from coremltools.optimize.torch.quantization.quantization_config import LinearQuantizerConfig
from diffusers import AutoencoderKLCogVideoX, AutoencoderKLHunyuanVideo
from diffusers.models.autoencoders.autoencoder_kl_mochi import MochiResnetBlock3D
from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer
from monai.networks.nets import BasicUNet
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.models import resnet18
from torchvision.models.video import r3d_18

from coreml_padfix import check, mil


def round_trip(vae):
    return Model(lambda x, vae: vae.decode(vae.encode(x).latent_dist.mode()).sample, vae)


def hunyuan_video():
    vae = AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
    )
    return round_trip(vae), (1, 3, 5, 16, 16)


def cogvideox():
    vae = AutoencoderKLCogVideoX(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )
    return round_trip(vae), (1, 3, 5, 16, 16)


def mochi_block():
    return Model(lambda x, block: block(x)[0], MochiResnetBlock3D(32, 32)), (1, 32, 3, 6, 6)


def basic_unet():
    return BasicUNet(features=(4,) * 6), (1, 1, 33, 33, 33)


def filter3d():
    kernel = torch.randn(1, 3, 3, 3)
    return Model(lambda x: kornia.filters.filter3d(x, kernel)), (1, 2, 5, 6, 7)


def with_padding_mode(model, mode):
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.padding_mode = mode
    return model


def replicate_r3d_18():
    return with_padding_mode(r3d_18(), "replicate"), (1, 3, 4, 32, 32)


def circular_resnet18():
    return with_padding_mode(resnet18(), "circular"), (1, 3, 64, 64)


LONG = (basic_unet, hunyuan_video, cogvideox, replicate_r3d_18, circular_resnet18)


@pytest.mark.parametrize(
    "make",
    [mochi_block, filter3d, *(pytest.param(f, marks=pytest.mark.sweep) for f in LONG)],
)
def test_a_model_that_stock_breaks_is_legal_delegated_and_right(make):
    model, shape = make()
    x = torch.randn(shape)
    assert stock_fails(model, x, **FP32)
    assert_delegated(model, x, torch.randn(shape), tolerance=1e-3, **FP32)


def test_the_example_writes_a_checked_program(tmp_path, monkeypatch, capsys):
    script, output = Path(__file__).parents[3] / "examples" / "coreml.py", tmp_path / "model.pte"
    monkeypatch.setattr(sys, "argv", [script.name, str(output), "--height", "32"])
    runpy.run_path(str(script))
    assert "circular padding on axes 2, 3 of 4 rewritten" in capsys.readouterr().out
    assert check(output.read_bytes()) == []
    assert len(mil.delegates(output.read_bytes())) == 1


# CoreMLQuantizer takes a minute to build its patterns, whatever the model.
@pytest.mark.sweep
def test_a_model_from_the_core_ml_quantizer_is_legal_delegated_and_right():
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1, padding_mode="replicate"),
        nn.ReLU(),
        nn.Conv3d(4, 4, 3, padding=1, padding_mode="circular"),
    )
    x = torch.randn(1, 2, 4, 5, 6)
    scheme = {"quantization_scheme": "symmetric", "activation_dtype": torch.quint8}
    quantizer = CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": scheme}))
    observed = prepare_pt2e(export(model, x).module(), quantizer)
    observed(x)
    quantized = convert_pt2e(observed)
    program = torch.export.export(quantized, (x,))
    lowered = lower(program, minimum_deployment_target=ct.target.iOS17, **FP32)
    assert (lowered.delegates, lowered.on_cpu) == (1, [])
    assert "quantize" in lowered.mil_operators
    lowered.assert_matches(quantized, x, tolerance=0.02)
