# K3's lengths. The budgets (90%, 7%, 2% and 1% of 10B tokens) and batches are ours.
# So are the amounts by which the long stages up-sample long documents and add synthetic tasks.
stages:
  - {length: 8192, batch: 262_144, tokens: 9_000_000_000}
  - {length: 65_536, batch: 262_144, tokens: 700_000_000, upsample: 4, synthetic: 0.02}
  - {length: 262_144, batch: 262_144, tokens: 200_000_000, upsample: 8, synthetic: 0.1}
  - {length: 1_048_576, batch: 1_048_576, tokens: 100_000_000, upsample: 8, synthetic: 0.2}
