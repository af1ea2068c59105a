"""`tune`: a pretrained model and rows in, an adapter out, by the same driver as the command."""
