# @package _global_
# Five sizes at four lengths, for little more than the cost of the longest. Name data.path= and model.vocab=.
widths: [192, 256, 384, 512, 640]
ratios: [10, 20, 40, 80]
branch: true
forecast: {times: 5}
