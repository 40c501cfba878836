"""The layout pass: lower the model as if it were contiguous, then give it back its layouts.

ATen         eager, boundary   record the layouts of the inputs and outputs
             contiguous        make everything contiguous, so that partitioners see nothing else
Edge         kernels -> plan -> cut -> rewrite
                               choose what runs in channels_last on the CPU, and insert the copies
ExecuTorch   declarations      declare what the tracer cannot
"""
