"""Ordinary `nn.Module`s, and decoding."""
