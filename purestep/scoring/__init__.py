"""Caption scores, and the CIDEr-D reward."""
