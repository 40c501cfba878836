"""Quantize torchvision's ShuffleNetV2 for an Ethos-U55, check it, and write the `.pte`.

python examples/ethos_u.py [OUTPUT.pte]

No NPU is needed. The check runs the TOSA that Vela compiled on Arm's reference model.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torchvision
import tosa_reference_model
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import get_symmetric_quantization_config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from arm_flip import EthosUPartitioner, EthosUQuantizer
from core_dimorder import to_edge_transform_and_lower


def main(model: torch.nn.Module, image: torch.Tensor, path: Path) -> None:
    spec = EthosUCompileSpec("ethos-u55-128")
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    module = torch.export.export(model.eval(), (image,)).module(check_guards=False)
    observed = prepare_pt2e(module, quantizer)
    observed(image)  # Calibrate. A real model needs a few hundred real images here.
    quantized = convert_pt2e(observed)

    with tempfile.TemporaryDirectory() as folder:
        partitioner = EthosUPartitioner(spec.dump_intermediate_artifacts_to(folder))
        program = torch.export.export(quantized, (image,))
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
        tosa = Path(folder, "out.tosa").read_bytes()
    print(*quantizer.findings, *partitioner.findings, sep="\n")

    # Only a quantize and a dequantize should be left for the CPU, around one delegate.
    graph = edge.exported_program().graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if len(calls) != 4:
        raise SystemExit(f"Part of the model runs on the CPU: {calls}")
    quantize, _, _, dequantize = calls
    levels = quantize.target(image, *quantize.args[1:])
    (result,), _ = tosa_reference_model.run(tosa, [levels.numpy()])
    actual = dequantize.target(torch.from_numpy(result), *dequantize.args[1:])
    expected = quantized(image)
    error = (actual.view_as(expected) - expected).norm() / expected.norm()
    if not error < 0.1:
        raise SystemExit(f"The NPU's result is {error:.1%} away from the quantized model's.")

    path.write_bytes(edge.to_executorch().buffer)
    print(f"{path} is one delegate, within {error:.1%} of the quantized model")


if __name__ == "__main__":
    # The weights are random, so nothing is downloaded. Pass weights="DEFAULT" for trained ones.
    torch.manual_seed(0)
    shufflenet, example = torchvision.models.shufflenet_v2_x0_5(), torch.randn(1, 3, 96, 96)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 96, 96)], shufflenet)
    main(shufflenet, example, Path(sys.argv[1] if len(sys.argv) > 1 else "shufflenet.pte"))
