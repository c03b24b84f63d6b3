# K3's lengths. The budgets (90%, 7%, 2% and 1% of 15T tokens) and the batch are ours, after Kimi K2.
# So are the amounts by which the long stages up-sample long documents and add synthetic tasks.
stages:
  - {length: 8192, batch: 67_108_864, tokens: 13_500_000_000_000}
  - {length: 65_536, batch: 67_108_864, tokens: 1_050_000_000_000, upsample: 4, synthetic: 0.02}
  - {length: 262_144, batch: 67_108_864, tokens: 300_000_000_000, upsample: 8, synthetic: 0.1}
  - {length: 1_048_576, batch: 67_108_864, tokens: 150_000_000_000, upsample: 8, synthetic: 0.2}
