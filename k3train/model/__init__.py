"""The K3 language model. Activations are [tokens, width]; matrices are stored [out, in]."""
