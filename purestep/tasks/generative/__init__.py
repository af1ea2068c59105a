"""Fine-tunes a pretrained vision-language model, by cross-entropy and by rewards."""
