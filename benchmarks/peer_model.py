"""The captioner and its data as they are usually written: `nn.TransformerDecoder` and a `DataLoader`."""

import json
import random
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.workloads import Workload
from purestep.data.text.tokenizer import END, PAD, START, plain_words

Batch = tuple[Tensor, Tensor, list[list[str]]]


class Captioner(nn.Module):
    def __init__(self, work: Workload, vocabulary: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.backbone, features = None, 384
        if work.backbone:
            resnet = torchvision.models.get_model(work.backbone, zero_init_residual=True)
            self.backbone, features = nn.Sequential(*list(resnet.children())[:-2]), resnet.fc.in_features
        self.visual_projection = nn.Linear(features, work.width)
        self.words, self.positions = (
            nn.Embedding(vocabulary, work.width),
            nn.Embedding(work.max_length, work.width),
        )
        self.embedding_norm, self.dropout = nn.LayerNorm(work.width, eps=1e-8), nn.Dropout(dropout)
        layer = nn.TransformerDecoderLayer(
            work.width, work.heads, 4 * work.width, dropout, "gelu", batch_first=True
        )
        self.transformer = nn.TransformerDecoder(layer, work.layers)
        self.output_bias = nn.Parameter(torch.zeros(vocabulary))
        for param in self.parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=0.02)

    def encode(self, inputs: Tensor) -> Tensor:
        features = self.backbone(inputs).flatten(2).transpose(1, 2) if self.backbone else inputs
        return self.visual_projection(features)

    def logits(self, memory: Tensor, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.dropout(self.embedding_norm(self.words(tokens) + self.positions.weight[:length]))
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.transformer(
            x, memory.repeat_interleave(len(tokens) // len(memory), 0), mask, tgt_is_causal=True
        )
        return F.linear(x, self.words.weight, self.output_bias)

    def forward(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        """Returns the cross-entropy of `tokens` [images · captions, T], which begin with the start token."""
        logits = self.logits(self.encode(inputs), tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PAD)


class Captions(Dataset[tuple[Tensor, list[Tensor], list[str]]]):
    def __init__(self, work: Workload, data: Path) -> None:
        self.work, self.data = work, data
        self.rows = [
            row for row in map(json.loads, (data / "captions.jsonl").open()) if row["split"] == "train"
        ]
        self.tokenizer = sentencepiece.SentencePieceProcessor(str(data / "tokenizer.model"))
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(work.image_size, (0.2, 1.0)),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, list[Tensor], list[str]]:
        name, texts = self.rows[index]["image"], [plain_words(text) for text in self.rows[index]["captions"]]
        if self.work.backbone:
            inputs = self.transform(Image.open(self.data / "images" / name).convert("RGB"))
        else:
            inputs = torch.from_numpy(np.load((self.data / "features" / name).with_suffix(".npy")))
        pieces = self.tokenizer.encode(random.sample(texts, self.work.captions))
        return (
            inputs,
            [torch.tensor([START, *ids[: self.work.max_length - 1], END]) for ids in pieces],
            texts,
        )

    def loader(self) -> DataLoader[Batch]:
        return DataLoader(self, self.work.images, shuffle=True, collate_fn=_collate, drop_last=True)


def _collate(examples: list[tuple[Tensor, list[Tensor], list[str]]]) -> Batch:
    inputs, captions, texts = zip(*examples, strict=True)
    tokens = nn.utils.rnn.pad_sequence([ids for group in captions for ids in group], batch_first=True)
    return torch.stack(inputs), tokens, list(texts)
