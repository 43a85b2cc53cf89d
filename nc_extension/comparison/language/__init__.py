"""The comparison of two causal language models, which are scored by their loss on each token."""
