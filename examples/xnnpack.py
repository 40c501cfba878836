"""Lower torchvision's ShuffleNetV2 for XNNPACK, check it against eager, and write the `.pte`.

python examples/xnnpack.py [OUTPUT.pte]
"""

import sys
from pathlib import Path

import torch
import torchvision
from executorch.runtime import Runtime

from core_dimorder import to_edge_transform_and_lower
from core_dimorder.xnnpack import XnnpackPartitioner


def main(model: torch.nn.Module, image: torch.Tensor, path: Path) -> None:
    program = torch.export.export(model.eval(), (image,))
    partitioner = XnnpackPartitioner()
    pte = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer
    print(*partitioner.findings, sep="\n")

    loaded = Runtime.get().load_program(pte)
    (actual,) = loaded.load_method("forward").execute([image])
    with torch.no_grad():
        torch.testing.assert_close(actual, model(image), atol=1e-3, rtol=1e-3)
    path.write_bytes(pte)
    print(f"{path} matches eager")


if __name__ == "__main__":
    # The weights are random, so nothing is downloaded. Pass weights="DEFAULT" for trained ones.
    shufflenet = torchvision.models.shufflenet_v2_x0_5()
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], shufflenet)
    output = Path(sys.argv[1] if len(sys.argv) > 1 else "shufflenet.pte")
    main(shufflenet, torch.randn(1, 3, 224, 224), output)
