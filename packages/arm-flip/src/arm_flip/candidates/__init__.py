"""The ways to lower a flip, a border, a transpose and a 3-D convolution, bit for bit alike."""
