# @package _global_
# IsoFLOP curves for an afternoon on a node of eight H100s. Name data.path=, and model.vocab= for its tokeniser.
widths: [320, 384, 448, 512, 640, 768, 896, 1024]
budgets: [3e16, 1e17, 3e17, 1e18]
ratio_range: [3, 150]
forecast: {times: 5}
