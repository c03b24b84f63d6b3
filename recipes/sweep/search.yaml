# @package _global_
# Learning rates and batches around the dial's own, at two sizes.
widths: [128, 256]
lrs: [0.25, 0.5, 1, 2, 4]
batches: [0.5, 1, 2]
