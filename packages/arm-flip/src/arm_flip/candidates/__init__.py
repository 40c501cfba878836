"""The ways to lower a flip, a pad, a transpose, a sum and a 3-D convolution, bit for bit alike."""
