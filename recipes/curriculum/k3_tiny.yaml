stages:
  - {length: 16, batch: 256, tokens: 3072}
  - {length: 32, batch: 256, tokens: 1024}
  - {length: 64, batch: 256, tokens: 512}
  - {length: 128, batch: 256, tokens: 512}
