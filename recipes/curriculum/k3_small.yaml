# K3's four lengths, divided by 64.
stages:
  - {length: 128, batch: 8192, tokens: 2_457_600}
  - {length: 1024, batch: 16_384, tokens: 393_216}
  - {length: 4096, batch: 32_768, tokens: 196_608}
  - {length: 16_384, batch: 65_536, tokens: 196_608}
