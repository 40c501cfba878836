"""From a camera's NV12 frame to a label, on an Ethos-U55: quantize, check, and write the `.pte`.

python examples/ethos_u.py [OUTPUT.pte]

No NPU is needed. The check runs the TOSA that Vela compiled on Arm's reference model.
"""

import operator
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
import tosa_reference_model
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import get_symmetric_quantization_config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from arm_flip import EthosUPartitioner, EthosUQuantizer
from core_dimorder import prepare_pt2e, to_edge_transform_and_lower


class Classifier(torch.nn.Module):
    """The two planes of an NV12 frame go in, as a camera gives them, and a label comes out."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network
        self.mean = torch.nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = torch.nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, luma: torch.Tensor, chroma: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y, chroma = luma[:, None].float(), chroma.permute(0, 3, 1, 2).float() - 128
        u, v = torch.nn.functional.interpolate(chroma, scale_factor=2).chunk(2, 1)
        image = torch.cat([y + 1.402 * v, y - 0.344 * u - 0.714 * v, y + 1.772 * u], 1)
        image = image.clamp(0, 255)[..., 12:108, 32:128] / 255  # The middle of the frame.
        logits = self.network((image - self.mean) / self.std)
        return logits.softmax(1).argmax(1).to(torch.uint8), logits


def main(model: torch.nn.Module, frame: tuple[torch.Tensor, ...], path: Path) -> None:
    spec = EthosUCompileSpec("ethos-u55-128")
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    module = torch.export.export(model.eval(), frame).module(check_guards=False)
    observed = prepare_pt2e(module, quantizer)
    observed(*frame)  # Calibrate. A real model needs a few hundred real frames here.
    quantized = convert_pt2e(observed)

    with tempfile.TemporaryDirectory() as folder:
        partitioner = EthosUPartitioner(spec.dump_intermediate_artifacts_to(folder))
        program = torch.export.export(quantized, frame)
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
        tosa = Path(folder, "out.tosa").read_bytes()
    print(*quantizer.findings, *partitioner.findings, sep="\n")

    # Nothing should be left for the CPU but to dequantize the logits.
    graph = edge.exported_program().graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    delegate, *others = (node for node in calls if node.target is not operator.getitem)
    if len(others) != 1:
        raise SystemExit(f"Part of the model runs on the CPU: {delegate, *others}")
    (dequantize,) = others
    planes = dict(zip(graph.find_nodes(op="placeholder")[-2:], frame, strict=True))
    results, _ = tosa_reference_model.run(tosa, [planes[x].numpy() for x in delegate.args[1:]])
    label, levels = (torch.from_numpy(result).flatten() for result in sorted(results, key=np.size))
    logits = dequantize.target(levels, *dequantize.args[1:])
    expected = quantized(*frame)[1].flatten()
    error = (logits - expected).norm() / expected.norm()
    if not error < 0.1 or label != logits.argmax():
        raise SystemExit(f"The NPU's result is {error:.1%} away from the quantized model's.")

    path.write_bytes(edge.to_executorch().buffer)
    print(f"{path} is one delegate. It says {int(label)}, and its logits are within {error:.1%}")


if __name__ == "__main__":
    # The weights are random, so nothing is downloaded. An Ethos-U55 ranks up to 127 classes.
    torch.manual_seed(0)
    shufflenet = torchvision.models.shufflenet_v2_x0_5(num_classes=100)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 96, 96)], shufflenet)
    sizes = (1, 120, 160), (1, 60, 80, 2)
    example = tuple(torch.randint(256, size, dtype=torch.uint8) for size in sizes)
    output = Path(sys.argv[1] if len(sys.argv) > 1 else "shufflenet.pte")
    main(Classifier(shufflenet), example, output)
