stages:
  - {length: 256, batch: 8192, tokens: 4_096_000}
