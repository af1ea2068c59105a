"""Splits a state's large tensors among the processes, and runs a model on them with torch's FSDP2.

A *split* tensor is a DTensor, of whose rows each process holds one *piece*. A *unit* is a layer whose weights
are gathered just while it runs. (A *shard*, everywhere in purestep, is a part of a batch.)
"""
