"""A model for an installed lowerbench to run."""

import torch

ModelUnderTest = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())
ModelInputs = (torch.randn(1, 3, 8, 8),)
