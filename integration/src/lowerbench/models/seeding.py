"""Stand-in weights under which a network's outputs depend on its inputs."""

import textwrap
from collections.abc import Sequence

import torch
from torch import nn

from lowerbench._upstream import pytree
from lowerbench.models.model import Call

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# A constant start below this, such as a zeroed head or a layer scale, switches its branch off.
_SWITCHED_OFF = 1e-3


def seeded_note(failure: Exception | None = None) -> str:
    """Why a published model lacks its weights: a download's `failure`, or the user's wish."""
    why = "as --no-pretrained asks"
    if failure is not None:
        cause = textwrap.shorten(str(failure), 160)
        why = f"since pretrained ones could not be downloaded ({cause})"
    return f"The weights are seeded, with calibrated batch norms, {why}."


@torch.no_grad()
def seed_weights(module: nn.Module, calls: Sequence[Call]) -> None:
    """Leaves `module` in eval mode, with each batch norm's statistics taken from `calls`."""
    for name, parameter in module.named_parameters():
        if not name.endswith("bias") and parameter.abs().max() < _SWITCHED_OFF:
            if parameter.squeeze().dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.uniform_(0.2, 0.4)
    module.eval()
    norms = [part for part in module.modules() if isinstance(part, _BATCH_NORMS)]
    for norm in norms:
        # Random layers whose ReLUs cut half of all values amplify rounding errors, as trained
        # ones do not. A positive bias keeps most values in the linear part.
        if norm.bias is not None:
            norm.bias.uniform_(0.5, 1.5)
        norm.momentum = 1.0
        norm.train()
    if norms:
        batch = Call(*pytree.tree_map(lambda *parts: _stack(parts), *map(tuple, calls)))
        module(*batch.args, **batch.kwargs)
    module.eval()


def _stack(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """One batch from all samples. A detector takes unbatched images, and gets the first."""
    return torch.cat(list(parts)) if parts[0].dim() > 3 else parts[0]
