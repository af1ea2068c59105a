"""Every shipped experiment, with the bindings and the data that make it small enough for a test."""

import shutil

import numpy as np

from tests import conversations, formats, tiny_vlms
from tests.commands import bind
from tests.support import write_coco_data, write_csv_data, write_images

_COMMON = [
    "STEPS=6", "BATCH_SIZE=4", "SHARDS=2", "THREADS=1", "WORKERS=0",
    "LOG_EVERY=3", "EVAL_EVERY=3", "CHECKPOINT_EVERY=100", "Stage.eval_batch_size=2",
]  # fmt: skip
_DECODER = [
    "Decoder.width=16",
    "Decoder.heads=2",
    "Decoder.layers=1",
    "Decoder.mlp_width=16",
    "Captioner.max_length=8",
]
_BERT = ["Text.width=16", "Text.heads=2", "Text.layers=1", "Text.mlp_width=16", "Text.dropout=0.1"]
_PYTHIA = [f"PythiaSizes.{name}_width=8" for name in ("embedding", "lstm", "attention", "joint", "text_head")]
_SCENES = ["Data.scenes=(10, 3, 3)"]
_CNN = [*_SCENES, "SmallCnn.widths=(4, 8, 8)"]
_FOR_RESNET = ["Vision.backbone=@SmallCnn()", "SmallCnn.widths=(4, 8, 8)", "Vision.image_size=32"]
_DINO = ["HuggingFace.name='{dino}'", "Vision.image_size=32"]
_NAMED = ["Text.name='{bert}'"]
# The published rates would leave VL-BERT's visual gains within rounding of 0 for all six steps.
_VLBERT = [*_NAMED, "linear.warmup=1", "adamw.learning_rate=1e-3"]
# So that a context takes several windows.
_WINDOWS = ["ExtractiveQa.max_question_length=6", "ExtractiveQa.overlap=14"]

_RANDOM_VLM = ["RandomVlm.width=16", "RandomVlm.layers=1", "RandomVlm.image_size=32"]
# A random model seldom says a reference's word, so this reward is one that it can earn.
_SHORT_TEXTS = [
    "Vlm.max_new_tokens=6", "Lora.rank=2", "VlmPolicyGradient.samples=4",
    "VlmPolicyGradient.rewards=[@cider_d, @regex_match]", "regex_match.pattern='^[^e]*$'",
]  # fmt: skip

# What the release's spatial_spatialsense.gin froze.
FROZEN_GAINS = "Stage.frozen=['backbone.*', 'bert.*', 'region_*', 'text_norm.*', 'visual_words']"

# For each: its bindings, and what writes its data.
EXPERIMENTS = {
    "scst": ([*_DECODER, *_CNN], None),
    "scst_photos": ([*_DECODER, *_DINO], write_csv_data),
    "scst_coco": (
        [
            *_DECODER,
            "Torchvision.name='squeezenet1_1'",
            "Vision.image_size=48",
            # Within three steps it must learn enough words for some samples to earn a reward.
            "sgd.learning_rate=[('decoder.output_bias', 15.0), ('*', 0.01)]",
            "Scst.samples=20",
        ],
        write_coco_data,
    ),
    "chat": (["Pretrained.name='{qwen}'", "Lora.rank=2", "Vlm.max_new_tokens=6"], conversations.write_data),
    "chat_7b": (
        ["Pretrained.name='{qwen}'", "Vlm.max_length=None", "Vlm.image_options={{}}", "Vlm.max_new_tokens=6"],
        conversations.write_data,
    ),
    "dpo": (["Data.scenes=(5, 2, 2)", "Lora.rank=2", "Vlm.max_new_tokens=6"], None),
    # Its rounds have three steps, so the tests stop it between two updates.
    "reasoning": (
        [
            "Data.scenes=(10, 1, 1)",
            "Lora.rank=2",
            "Vlm.max_new_tokens=6",
            "VlmPolicyGradient.samples=3",
            "VlmPolicyGradient.updates=3",
            "VlmPolicyGradient.replacements=1",
            "VlmPolicyGradient.top_k=20",
            "format/regex_match.pattern='^<'",
        ],
        None,
    ),
    "vlm": ([*_SCENES, *_RANDOM_VLM, *_SHORT_TEXTS], None),
    "vlm_photos": (["Pretrained.name='{smolvlm}'", *_SHORT_TEXTS], write_csv_data),
    "vlm_coco": (
        [
            "Pretrained.name='{qwen}'",
            "Pretrained.dtype='fp32'",
            "Vlm.image_options={{'min_pixels': 256, 'max_pixels': 1024}}",
            *_SHORT_TEXTS,
        ],
        write_coco_data,
    ),
    "virtex": ([*_DECODER, *_CNN], None),
    "virtex_coco": ([*_DECODER, *_FOR_RESNET], formats.coco_with_instances),
    "clip_lite": ([*_BERT, *_CNN, "ClipLite.width=8", "ClipLite.visual=True", "ClipLite.textual=True"], None),
    "clip_lite_photos": ([*_DINO, *_NAMED, "ClipLite.width=8"], write_csv_data),
    "clip_lite_coco": ([*_FOR_RESNET, *_NAMED, "ClipLite.width=8", "ClipLite.critic='mlp'"], write_coco_data),
    "probe": (_CNN, None),
    "probe_imagenet": (_FOR_RESNET, formats.class_folders),
    "finetune": (_CNN, None),
    "finetune_inaturalist": (_FOR_RESNET, formats.inaturalist),
    "vlbert": ([*_BERT, *_CNN], None),
    "vlbert_captions": ([*_VLBERT, "VlBert.frequencies=2"], formats.conceptual_captions),
    "vlbert_vqa": ([*_BERT, *_CNN], None),
    "vlbert_vqa_v2": ([*_VLBERT, "Precomputed.path='regions'"], formats.vqa_v2),
    "spatial": ([*_BERT, *_CNN], None),
    "spatial_spatialsense": ([*_FOR_RESNET, *_VLBERT], formats.spatialsense),
    "memes": ([*_BERT, *_CNN, "Swa.refresh_batches=2", "RocStar.history=6", "Stage.metric='loss'"], None),
    "memes_hateful": (_VLBERT, formats.hateful_memes),
    # No gain counts, so that the rate falls within the run.
    "vqa": (
        [
            *_PYTHIA,
            *_CNN,
            "EVAL_EVERY=1",
            "Plateau.threshold=100.0",
            "Plateau.metric='loss'",
            "Plateau.patience=1",
        ],
        None,
    ),
    "vqa_photos": ([*_PYTHIA, *_DINO], formats.question_table),
    "vqa_v2": (_PYTHIA, formats.vqa_v2),
    "gapped_text": ([*_BERT, *_SCENES, "GappedText.mlm_weight=0.5"], None),
    "gapped_text_prose": (_NAMED, lambda folder: formats.prose(folder / "book.txt")),
    "gapped_text_roberta": (["Text.name='{roberta}'", "Text.max_length=40"], formats.generated_epochs),
    "extractive_qa": ([*_BERT, *_SCENES, *_WINDOWS, "Text.max_length=24"], None),
    "extractive_qa_squad": (["Text.name='{roberta}'", *_WINDOWS, "Text.max_length=64"], formats.squad),
    "wgan": ([*_SCENES, "GanSizes.width=2", "GanSizes.image_size=16", "Wgan.critic_steps=2"], None),
    "wgan_images": (
        ["GanSizes.width=1", "GanSizes.image_size=28", "Wgan.critic_steps=2"],
        formats.class_folders,
    ),
}
# Settings that matter on a GPU, and that no shrunken experiment has: the experiment, and further bindings.
VARIANTS = {
    "scst_bf16": ("scst", ["Stage.precision='bf16'", "SHARDS=1", "Stage.average=@Ema()"]),
    "scst_fp16": (  # Its first two steps overflow.
        "scst",
        ["Stage.precision='fp16'", "Stage.scaler=@loss_scaler()", "loss_scaler.initial=2e6"],
    ),
    "scst_lengths": ("scst", ["Captioner.max_length=30", "Stage.pad_to_multiple=2"]),
    "vlm_bf16": ("vlm_photos", ["Stage.precision='bf16'", "Pretrained.dtype='bf16'"]),
    "dinov2_trained": ("scst_photos", ["Vision.cache_features=False", "Vision.image_size=24"]),
}
PRETRAINED = ("chat", "chat_7b", "dpo", "reasoning", "vlm", "vlm_bf16", "vlm_coco", "vlm_photos")
_MODELS = {
    "smolvlm": lambda folder: tiny_vlms.shared("smolvlm"),
    "qwen": lambda folder: tiny_vlms.shared("qwen2_5_vl"),
    "dino": formats.tiny_dinov2,
    "bert": formats.tiny_encoder,
    "roberta": lambda folder: formats.tiny_encoder(folder, "roberta"),
}


def arguments(name, folder, data=None):
    """With `data`, a function that writes other data than the experiment's usual."""
    if name in VARIANTS:
        return [*arguments(VARIANTS[name][0], folder, data), *bind(*VARIANTS[name][1])]
    bindings, usual = EXPERIMENTS[name]
    models = {
        model: write(folder / model) for model, write in _MODELS.items() if f"{{{model}}}" in str(bindings)
    }
    flags = [
        f"--gin_file=experiments/{name}.gin",
        *bind(*_COMMON, *(binding.format(**models) for binding in bindings)),
    ]
    return [*flags, f"--data={(data or usual)(folder / 'data')}"] if data or usual else flags


def new_inputs(task, folder, scratch):
    """What the task, trained in `folder`, can predict for. None if it makes no predictions."""
    path = dict(task.example_query).get("path")
    vision = getattr(task, "vision", None) or getattr(getattr(task, "vlbert", None), "vision", None)
    if path == "passage.txt":
        (scratch / path).write_text("a red circle <gap> a blue square <gap> and a cross")
    elif path == "conversations.jsonl":
        conversations.write_rows(scratch, conversations.chat_rows()).rename(scratch / path)
    elif path and vision and vision.precomputed_features():
        np.savez(scratch / (path := "100.npz"), **formats.random_regions(0))
        if getattr(task, "second", None):
            shutil.copytree(folder / "data/grid", scratch / "grid")
    elif path and path != "samples/":
        write_images(scratch / (path := "photos"), 3)
    return path and scratch / path
