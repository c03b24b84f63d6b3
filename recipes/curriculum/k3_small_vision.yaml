stages:
  - {length: 256, batch: 4096, tokens: 1_638_400}
