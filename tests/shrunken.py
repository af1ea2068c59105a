"""Every shipped experiment, with the bindings and the data that make it small enough for a test."""

from tests.support import bind, write_coco_data, write_csv_data

_COMMON = [
    "STEPS=6", "BATCH_SIZE=4", "SHARDS=2", "THREADS=1", "WORKERS=0",
    "LOG_EVERY=3", "EVAL_EVERY=3", "CHECKPOINT_EVERY=100", "Stage.eval_batch_size=2",
]  # fmt: skip
_CAPTIONER = [
    "Decoder.width=16",
    "Decoder.heads=2",
    "Decoder.layers=1",
    "Decoder.mlp_width=16",
    "Captioner.max_length=8",
]


def _tiny_dinov2(folder):
    import torch
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=4
    )
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessor().save_pretrained(folder)
    return folder


def _scst(folder):
    return bind(*_CAPTIONER, "Data.scenes=(10, 3, 3)", "SmallCnn.widths=(4, 8, 8)")


def _scst_photos(folder):
    encoder = _tiny_dinov2(folder / "encoder")
    settings = bind(*_CAPTIONER, f"HuggingFace.name='{encoder}'", "Vision.image_size=32")
    return [*settings, f"--data={write_csv_data(folder / 'data')}"]


def _scst_coco(folder):
    settings = bind(*_CAPTIONER, "Torchvision.name='squeezenet1_1'", "Vision.image_size=48")
    # Within three steps it must learn enough words for some samples to earn a reward.
    settings += bind("sgd.learning_rate=[('decoder.output_bias', 30.0), ('*', 0.01)]")
    return [*settings, f"--data={write_coco_data(folder / 'data')}"]


EXPERIMENTS = {"scst": _scst, "scst_photos": _scst_photos, "scst_coco": _scst_coco}


def arguments(name, folder):
    return [f"--gin_file=experiments/{name}.gin", *bind(*_COMMON), *EXPERIMENTS[name](folder)]
