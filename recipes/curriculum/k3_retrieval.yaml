stages:
  - {length: 256, batch: 16_384, tokens: 16_384_000, synthetic: 0.75, tasks: [recall, recall, needles]}
  - {length: 1024, batch: 16_384, tokens: 4_096_000, synthetic: 0.75, tasks: [recall, recall, needles]}
  - {length: 4096, batch: 16_384, tokens: 4_096_000, synthetic: 0.75, tasks: [recall, recall, needles]}
  - {length: 16_384, batch: 32_768, tokens: 8_192_000, synthetic: 0.75, tasks: [recall, recall, needles]}
