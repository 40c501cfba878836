"""The layout pass: lower the model as if it were contiguous, then give it back its layouts.

ATen     boundary     record the layouts of the inputs and outputs
         contiguous   make everything contiguous, so that partitioners see nothing else
Edge     absorption   hand a delegate the boundary copies that it can make for free
         kernels -> plan -> cut -> rewrite
                      choose what runs in channels_last on the CPU, and insert the copies
"""
