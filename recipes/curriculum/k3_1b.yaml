# K3's lengths. The budgets (90%, 7%, 2% and 1% of 10B tokens) and batches are ours.
stages:
  - {length: 8192, batch: 262_144, tokens: 9_000_000_000}
  - {length: 65_536, batch: 262_144, tokens: 700_000_000}
  - {length: 262_144, batch: 262_144, tokens: 200_000_000}
  - {length: 1_048_576, batch: 1_048_576, tokens: 100_000_000}
