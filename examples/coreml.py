"""From a SqueezeNet for 360-degree panoramas to a checked .pte for Core ML.

    python examples/coreml.py squeezenet.pte

The left and right edges of a panorama meet, so the convolutions pad circularly. ExecuTorch's own
partitioner cannot lower that. This script needs coreml-padfix and torchvision, and no Mac.
"""

import argparse
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from torchvision.models import squeezenet1_1

from coreml_padfix import CoreMLPartitioner, check, mil

parser = argparse.ArgumentParser(description="Lower a SqueezeNet for Core ML, and check it.")
parser.add_argument("output", type=Path, help="the .pte to write")
parser.add_argument("--height", type=int, default=224, help="of the image, which is twice as wide")
parser.add_argument("--weights", help="such as IMAGENET1K_V1, to download (default: random ones)")
options = parser.parse_args()

torch.manual_seed(0)
model = squeezenet1_1(weights=options.weights).eval()
for layer in model.modules():
    if isinstance(layer, torch.nn.Conv2d) and any(layer.padding):
        layer.padding_mode = "circular"
image = torch.randn(1, 3, options.height, 2 * options.height)

# Lower as usual. With lower_full_graph, an operator that would stay on the CPU is an error.
partitioner = CoreMLPartitioner(lower_full_graph=True)
program = torch.export.export(model, (image,))
pte = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer
print(f"{len(partitioner.findings)} findings. The first:\n{partitioner.findings[0]}")

# Look for what Core ML is known to refuse.
if violations := [finding for finding in check(pte) if finding.kind == "violation"]:
    raise SystemExit("\n".join(map(str, violations)))

# Evaluate the Core ML program that the .pte holds. It computes in fp16, so allow 1% of the range.
(delegate,) = mil.delegates(pte)
(actual,) = delegate.run([image])
expected = model(image).detach()
torch.testing.assert_close(actual, expected, rtol=0, atol=0.01 * float(expected.abs().max()))

options.output.write_bytes(pte)
print(f"Wrote {options.output}: one delegate, which matches PyTorch and breaks no known load rule.")
