stages:
  - {length: 2048, batch: 32_768, tokens: 327_680_000}
